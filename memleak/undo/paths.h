// Where a file lies, and whether changes to it are logged.
// Nothing here allocates: libc's calls are also made in signal handlers, and between vfork and exec.
#pragma once
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace {

// These go round the wrappers.
int raw_open(const char* path, int flags, mode_t mode = 0, int at = AT_FDCWD) {
  return syscall(SYS_openat, at, path, flags | O_CLOEXEC, mode);
}
void raw_close(int descriptor) { syscall(SYS_close, descriptor); }
bool raw_write(int descriptor, const char* text, long size) {
  return syscall(SYS_write, descriptor, text, size) == size;
}
bool raw_link(const char* from, const char* to) { return !syscall(SYS_linkat, AT_FDCWD, from, AT_FDCWD, to, 0); }
bool raw_rename(const char* from, const char* to) {
  return !syscall(SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0);
}
bool raw_unlink(const char* path, int flags = 0) { return !syscall(SYS_unlinkat, AT_FDCWD, path, flags); }

struct Path {
  char text[PATH_MAX];

  Path() { text[0] = 0; }
  operator const char*() const { return text; }
  const char* name() const { return strrchr(text, '/') + 1; }

  // Writes from an offset on, and says whether it all fitted.
  [[gnu::format(printf, 3, 4)]] bool print(size_t offset, const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t length = vsnprintf(text + offset, sizeof text - offset, format, arguments);
    va_end(arguments);
    return offset + length < sizeof text;
  }
  bool read_link(const char* link) {
    ssize_t length = readlink(link, text, sizeof text - 1);
    return length > 0 && !(text[length] = 0);
  }
  bool of_descriptor(int descriptor) {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return read_link(link) && text[0] == '/';
  }
  void to_parent_of(const Path& file) { print(0, "%.*s", int(file.name() - file.text - 1) ?: 1, file.text); }
};

Path undo_folder;       // empty while nothing is logged
Path project;           // the folder in which memleak was started
char outputs[1 << 18];  // the project, and then memleak's own outputs, each ended by a NUL

bool is_within(const char* path, const char* folder) {
  size_t length = strlen(folder);
  return length && !strncmp(path, folder, length) && (!path[length] || path[length] == '/');
}

// Each is a variable and a folder below what it names. Not all of ~/.cache: some projects train into it.
constexpr const char* kCaches[][2] = {
    {"HOME", "/.cache/huggingface"},
    {"HOME", "/.cache/torch"},
    {"HOME", "/.cache/torch_extensions"},
    {"HOME", "/.cache/pip"},
    {"HOME", "/.cache/uv"},
    {"HOME", "/.cache/memleak"},
    {"HOME", "/.triton"},
    {"HOME", "/.nv"},
    {"XDG_CACHE_HOME", "/huggingface"},
    {"XDG_CACHE_HOME", "/torch"},
    {"XDG_CACHE_HOME", "/torch_extensions"},
    {"XDG_CACHE_HOME", "/memleak"},
    {"HF_HOME", "/hub"},
    {"HF_HOME", "/datasets"},
    {"HF_HOME", "/modules"},
    {"HF_HOME", "/xet"},
    {"HF_HOME", "/assets"},
    {"TORCH_HOME", "/hub"},
    {"TRITON_HOME", "/.triton"},
    {"HF_HUB_CACHE", ""},
    {"HUGGINGFACE_HUB_CACHE", ""},
    {"HF_DATASETS_CACHE", ""},
    {"TORCH_EXTENSIONS_DIR", ""},
    {"TORCHINDUCTOR_CACHE_DIR", ""},
    {"TRITON_CACHE_DIR", ""},
    {"MEMLEAK_CACHE_DIR", ""},
};
// A variable that names the cache itself may point at a whole scratch disk, so the folder's name has to agree.
constexpr const char* kCacheWords[] = {"cache",    "hub",        "hf",       "huggingface",
                                       "datasets", "extensions", "inductor", "triton"};
// These are caches wherever they lie. Most are Hugging Face's, under any `cache_dir`.
constexpr const char* kCachePatterns[] = {
    "*/models--*/blobs/*",   "*/models--*/snapshots/*",   "*/models--*/refs/*",
    "*/datasets--*/blobs/*", "*/datasets--*/snapshots/*", "*/datasets--*/refs/*",
    "*/__pycache__/*",       "*/.pytest_cache/*",         "*/torchinductor_*/*"};

// Says whether a path has each piece between the stars, in order. fnmatch allocates.
bool matches(const char* path, const char* pattern) {
  for (const char* end; path && (end = strchr(++pattern, '*')); pattern = end)
    if ((path = static_cast<const char*>(memmem(path, strlen(path), pattern, end - pattern))))
      path += end - pattern;
  return path;
}

bool is_named_as_cache(const Path& folder) {
  for (const char* word : kCacheWords)
    if (strcasestr(folder.name(), word)) return true;
  return false;
}

// Takes the links out of a path whose end need not exist.
bool resolve_folder(Path& path) {
  Path rest;
  if (!rest.print(0, "%s%s", path.text[0] == '/' ? "" : "./", path.text)) return false;
  for (char* end = rest.text + strlen(rest); end;
       end = static_cast<char*>(memrchr(rest.text, '/', end - rest.text))) {
    char cut = *end;
    *end = 0;
    int folder = raw_open(rest, O_PATH);
    *end = cut;
    if (folder < 0) continue;
    bool is_known = path.of_descriptor(folder);
    raw_close(folder);
    return is_known && path.print(strlen(path), "%s", end);
  }
  return false;
}

// The variables are read each time, since a script may set them. Resolving one takes system calls, so that is
// done again only for a new value.
bool is_in_cache(const char* path) {
  const char* inside = path + (is_within(path, project) ? strlen(project) : 0);
  for (const char* pattern : kCachePatterns)
    if (matches(inside, pattern)) return true;
  static struct {
    char given[512], real[512];
  } known[sizeof kCaches / sizeof *kCaches];
  auto* cache = known;
  for (auto [variable, below] : kCaches) {
    auto& [given, real] = *cache++;
    const char* root = getenv(variable);
    if (!root || !*root || strlen(root) >= sizeof given) continue;
    if (strcmp(root, given)) {
      Path folder;
      bool is_usable = folder.print(0, "%s%s", root, below) && resolve_folder(folder) &&
                       strlen(folder) < sizeof real && (*below || is_named_as_cache(folder));
      strcpy(real, is_usable && !is_within(project, folder) ? folder.text : "");
      strcpy(given, root);
    }
    if (is_within(path, real)) return true;
  }
  return false;
}

bool is_left_alone(const char* path) {
  for (const char* output = outputs + strlen(outputs) + 1; *output; output += strlen(output) + 1)
    if (is_within(path, output)) return true;
  return is_in_cache(path);
}

bool is_system_file(const char* path) {
  return is_within(path, "/proc") || is_within(path, "/sys") ||
         (is_within(path, "/dev") && !is_within(path, "/dev/shm"));
}

// Finds the absolute path without links in its folders. False if the call will fail, or is not to be logged.
bool locate(Path& path, int at, const char* name, bool follows_link) {
  Path given;
  if (!name || !given.print(0, "%s", name)) return false;
  for (int links = 0; links < 40; ++links) {
    for (size_t end = strlen(given); end > 1 && given.text[end - 1] == '/';) given.text[--end] = 0;
    char* slash = strrchr(given.text, '/');
    const char* last = slash ? slash + 1 : given.text;
    if (slash) *slash = 0;
    int folder = raw_open(!slash ? "." : slash == given.text ? "/" : given.text, O_PATH | O_DIRECTORY, 0, at);
    if (folder < 0) return false;
    bool is_known = path.of_descriptor(folder);
    raw_close(folder);
    if (!is_known || !*last || !strcmp(last, ".") || !strcmp(last, "..")) return false;
    if (!path.print(path.text[1] ? strlen(path) : 0, "/%s", last) || is_system_file(path)) return false;
    Path target;
    if (!follows_link || !target.read_link(path)) return true;
    int shared = target.text[0] == '/' ? 0 : path.name() - path.text;
    if (!given.print(0, "%.*s%s", shared, path.text, target.text)) return false;
  }
  return false;
}

// Calls `visit` with each name in a folder, for as long as it returns true.
template <typename Visit>
bool for_each_name(const char* path, Visit visit) {
  int folder = raw_open(path, O_RDONLY | O_DIRECTORY);
  bool goes_on = folder >= 0;
  alignas(8) char buffer[1024];
  for (long size; goes_on && (size = syscall(SYS_getdents64, folder, buffer, sizeof buffer)) > 0;)
    for (long offset = 0; goes_on && offset < size;) {
      auto* entry = reinterpret_cast<dirent64*>(buffer + offset);
      offset += entry->d_reclen;
      if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..")) goes_on = visit(entry->d_name);
    }
  if (folder >= 0) raw_close(folder);
  return goes_on;
}

}  // namespace
