// Puts this library's functions in place of libc's in a process that is running already, as pytest is.
#pragma once
#include <dlfcn.h>
#include <elf.h>
#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

namespace {

struct Replacement {
  const char* name;
  uintptr_t ours;
  void* theirs;
} replacements[128];
Replacement* replacements_end = replacements;

Replacement* replacement_of(const char* name) {
  for (Replacement* one = replacements; one != replacements_end; ++one)
    if (!strcmp(one->name, name)) return one;
  return nullptr;
}

// Returns the function that a wrapper stands in front of.
void* next_function(const char* name) {
  Replacement* one = replacement_of(name);
  return one ? one->theirs : dlsym(RTLD_NEXT, name);
}

// A loaded executable or library.
struct Object {
  const dl_phdr_info& info;

  const Elf64_Phdr* segment(uint32_t type, const void* holding = nullptr) const {
    for (const Elf64_Phdr* one = info.dlpi_phdr; one != info.dlpi_phdr + info.dlpi_phnum; ++one)
      if (one->p_type == type && (!holding || uintptr_t(holding) - info.dlpi_addr - one->p_vaddr < one->p_memsz))
        return one;
    return nullptr;
  }
  uintptr_t value(int64_t tag) const {
    const Elf64_Phdr* dynamic = segment(PT_DYNAMIC);
    for (auto* one = dynamic ? (Elf64_Dyn*)(info.dlpi_addr + dynamic->p_vaddr) : nullptr; one && one->d_tag; ++one)
      if (one->d_tag == tag) return one->d_un.d_val;
    return 0;
  }
  template <typename T>
  T* table(int64_t tag) const {  // the loader relocates these, except where they are read-only
    uintptr_t address = value(tag);
    return (T*)(address && address < info.dlpi_addr ? address + info.dlpi_addr : address);
  }
  const char* name_of(const Elf64_Sym& symbol) const { return table<char>(DT_STRTAB) + symbol.st_name; }

  // The GNU hash table chains the symbols that an object defines. The last of a chain has its low bit set.
  template <typename Visit>
  void for_each_function(Visit visit) const {
    auto* hash = table<uint32_t>(DT_GNU_HASH);
    if (!hash) return;
    uint32_t *buckets = hash + 4 + 2 * hash[2], *chain = buckets + hash[0] - hash[1];
    for (uint32_t* bucket = buckets; bucket != buckets + hash[0]; ++bucket)
      for (uint32_t index = *bucket; index; index = chain[index] & 1 ? 0 : index + 1)
        if (Elf64_Sym& symbol = table<Elf64_Sym>(DT_SYMTAB)[index]; ELF64_ST_TYPE(symbol.st_info) == STT_FUNC)
          visit(symbol);
  }

  bool overwrite(uint64_t& word, uint64_t value) const {
    uintptr_t size = getpagesize();
    void* page = (void*)(uintptr_t(&word) & -size);
    uint32_t flags = segment(PT_LOAD, &word)->p_flags;
    // The loader has made this part read-only, in whole pages.
    const Elf64_Phdr* fixed = segment(PT_GNU_RELRO, &word);
    if (fixed && uintptr_t(page) < ((info.dlpi_addr + fixed->p_vaddr + fixed->p_memsz) & -size)) flags &= ~PF_W;
    int protection = PROT_READ | (flags & PF_W ? PROT_WRITE : 0) | (flags & PF_X ? PROT_EXEC : 0);
    if (mprotect(page, size, protection | PROT_WRITE)) return false;
    word = value;
    return !mprotect(page, size, protection);
  }

  // Redirects the calls that this object makes.
  bool redirect_imports() const {
    bool is_done = true;
    auto* symbols = table<Elf64_Sym>(DT_SYMTAB);
    const char* names = table<char>(DT_STRTAB);
    for (auto [start, size] : (int64_t[][2]){{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}})
      for (Elf64_Rela *one = table<Elf64_Rela>(start), *end = one + value(size) / sizeof *one; one != end; ++one) {
        uint32_t type = ELF64_R_TYPE(one->r_info);
        bool is_address = type == R_X86_64_JUMP_SLOT || type == R_X86_64_GLOB_DAT || type == R_AARCH64_JUMP_SLOT ||
                          type == R_AARCH64_GLOB_DAT;
        Elf64_Sym& symbol = symbols[ELF64_R_SYM(one->r_info)];
        if (Replacement* found = is_address && !symbol.st_shndx ? replacement_of(names + symbol.st_name) : nullptr)
          is_done &= overwrite(*(uint64_t*)(info.dlpi_addr + one->r_offset), found->ours);
      }
    return is_done;
  }

  // Redirects the calls that objects which are loaded later will make to this one.
  bool redirect_exports() const {
    bool is_done = true;
    for_each_function([&](Elf64_Sym& symbol) {
      if (Replacement* found = replacement_of(name_of(symbol)))
        is_done &= overwrite(symbol.st_value, found->ours - info.dlpi_addr);
    });
    return is_done;
  }
};

bool attach() {
  if (replacements_end != replacements) return true;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void*) {
        Object object{*info};
        if (object.segment(PT_LOAD, replacements))
          object.for_each_function([&](Elf64_Sym& symbol) {
            if (void* theirs = dlsym(RTLD_NEXT, object.name_of(symbol)))
              *replacements_end++ = {object.name_of(symbol), info->dlpi_addr + symbol.st_value, theirs};
          });
        return 0;
      },
      nullptr);
  return replacement_of("close") &&
         !dl_iterate_phdr(
             [](dl_phdr_info* info, size_t, void*) {
               Object object{*info};
               bool is_libc = object.segment(PT_LOAD, replacement_of("close")->theirs);
               return int(!(is_libc ? object.redirect_exports() : object.redirect_imports()));
             },
             nullptr);
}

}  // namespace
