// Stands in front of libc's calls that change a file, and logs each. library.py builds and preloads it.
// A change whose original cannot be kept is refused.
#include <sys/time.h>
#include <utime.h>

#include "attach.h"
#include "log.h"

#define NEXT(name)                                                  \
  ([] {                                                             \
    static void* function;                                          \
    if (!function) function = next_function(#name);                 \
    return reinterpret_cast<decltype(&::name)>(function);           \
  }())

namespace {

// A descriptor that was opened for writing. Not every close is seen, so the inode is checked on each use.
struct Writer {
  ino_t inode;
  bool appends;
} writers[4096];

Writer* slot_of(int descriptor) { return size_t(descriptor) < sizeof writers / sizeof *writers ? writers + descriptor : nullptr; }

bool is_writer(int descriptor, Stat& file, bool must_append = false) {
  Writer* writer = slot_of(descriptor);
  return writer && writer->inode && (writer->appends || !must_append) && !fstat(descriptor, &file) && file.st_ino == writer->inode;
}

int refuse(const char* path) {
  int error = errno;
  char line[PATH_MAX + 256];
  const char* format = "memleak: A change to %s was refused, since it could not be undone: %s. --write-files lets it through.\n";
  raw_write(2, line, snprintf(line, sizeof line, format, path, strerror(error)));
  return errno = error, -1;
}

bool has_writer(const Stat& file) {
  Stat open_file;
  for (Writer& writer : writers)
    if (writer.inode == file.st_ino && is_writer(&writer - writers, open_file)) return true;
  return false;
}

bool find(Path& path, int at, const char* name, bool follows_link) {
  return *undo_folder.text && !is_logging && locate(path, at, name, follows_link) && !is_left_alone(path);
}

// The originals must outlast a program that empties or moves the folder in which they lie.
bool is_needed(const Path& path) {
  Path run;
  run.to_parent_of(undo_folder);
  errno = EBUSY;
  return strstr(path, run.name()) || is_within(undo_folder, path);
}

bool is_rust_temporary(const Path& path) { return !strncmp(path.name(), ".tmp", 4) && strlen(path.name()) == 10; }

void track(int descriptor, const Stat& file, bool appends) {
  if (Writer* writer = slot_of(descriptor)) *writer = {file.st_ino, appends};
}

// `call` opens the file. Writes through stdio stay inside libc, so they cannot be `counted`.
template <typename Call>
int opening(int at, const char* name, int flags, bool is_counted, Call call) {
  auto unlogged = [&] {
    int descriptor = call();
    return track(descriptor, Stat{}, false), descriptor;
  };
  if (!(flags & (O_ACCMODE | O_CREAT | O_TRUNC)) || (flags & (O_PATH | O_DIRECTORY))) return unlogged();
  Path path;
  if (!find(path, at, name, !(flags & (O_NOFOLLOW | O_EXCL)))) return unlogged();
  Log log;
  Stat file;
  bool exists = !lstat(path, &file), is_writing = flags & (O_ACCMODE | O_TRUNC);
  bool changes = exists ? S_ISREG(file.st_mode) && is_writing && !(flags & O_EXCL) && !eaccess(path, W_OK) : flags & O_CREAT;
  if (!log || !changes) return log.release(), unlogged();  // opening a pipe may wait
  Write write = flags & O_TRUNC ? Write::Truncate : flags & O_APPEND ? Write::Append : Write::Anywhere;
  if (exists ? !log.keep_contents(path, file, write)
             : !log.keep_parent(path) || (is_rust_temporary(path) && !log.keep_neighbours(path)))
    return refuse(path);
  int descriptor = call();
  if (descriptor < 0 || fstat(descriptor, &file)) return descriptor;
  if (!exists) log.made(path, file);
  bool appends = exists && write == Write::Append;
  if (appends && !(is_counted && slot_of(descriptor))) log.record(Event::Uncounted, file);
  return track(descriptor, file, appends), descriptor;
}

int open_at(int at, const char* name, int flags, mode_t mode) {
  return opening(at, name, flags, true, [&] { return NEXT(openat64)(at, name, flags, mode); });
}

template <typename Call>
FILE* opening_stream(const char* name, const char* mode, Call call) {
  int flags = *mode == 'w' ? O_WRONLY | O_CREAT | O_TRUNC : *mode == 'a' ? O_WRONLY | O_CREAT | O_APPEND : 0;
  for (const char* letter = mode; *letter && *letter != ','; ++letter) flags |= *letter == '+' ? O_WRONLY : *letter == 'x' ? O_EXCL : 0;
  FILE* stream = nullptr;
  opening(AT_FDCWD, name, flags, false, [&] { return (stream = call()) ? fileno(stream) : -1; });
  return stream;
}

template <typename Call>
int closing(int descriptor, Call call) {
  Stat file;
  if (is_logging || !is_writer(descriptor, file)) return call();
  char link[32];
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  int reader = raw_open(link, O_RDONLY), result = call(), error = errno;
  if (reader >= 0) {
    if (Log log; log) log.seal(reader);
    raw_close(reader);
  }
  return errno = error, result;
}

// `call` creates something under `name`, which it may first complete, and returns less than zero if it fails.
template <typename Call>
int making(int at, const char* name, Call call, Event event = Event::Made) {
  Path path;
  if (!find(path, at, name, false)) return call();
  Log log;
  if (log && !log.keep_parent(path)) return refuse(path);
  int result = call();
  if (Stat file; log && result >= 0 && locate(path, at, name, false) && !lstat(path, &file)) {
    bool is_new = event == Event::Made || file.st_nlink == 1;  // a link gives an unnamed file its first name
    is_new ? log.made(path, file) : log.record(event, file, path);
    if (result > 0) track(result, file, false);
  }
  return result;
}

int make_temporary(char* pattern, int suffix, int flags) {
  return making(AT_FDCWD, pattern, [&] { return NEXT(mkostemps64)(pattern, suffix, flags); });
}

int make_link(int from_at, const char* from, int at, const char* name, int flags) {
  return making(at, name, [&] { return NEXT(linkat)(from_at, from, at, name, flags); }, Event::Placed);
}

int remove_at(int at, const char* name, int flags) {
  Path path;
  if (!find(path, at, name, false)) return NEXT(unlinkat)(at, name, flags);
  Log log;
  Stat file;
  bool changes = log && !lstat(path, &file) && S_ISDIR(file.st_mode) == bool(flags & AT_REMOVEDIR);
  if (changes && (is_needed(path) || !log.keep_parent(path) || !log.keep_name(path, file, true))) return refuse(path);
  // First, so that a kill between the two cannot make it look like another process's doing.
  if (changes) log.removed(path, file);
  int result = NEXT(unlinkat)(at, name, flags);
  if (result) log.give_back(path);
  return result;
}

int rename_at(int from_at, const char* from_name, int to_at, const char* to_name, unsigned flags) {
  auto call = [&] {
    return flags ? NEXT(renameat2)(from_at, from_name, to_at, to_name, flags) : NEXT(renameat)(from_at, from_name, to_at, to_name);
  };
  Path from, to;
  if (!*undo_folder.text || !locate(from, from_at, from_name, false) || !locate(to, to_at, to_name, false)) return call();
  bool logs_source = !is_left_alone(from), logs_target = !is_left_alone(to);
  if (!logs_source && !logs_target) return call();
  Log log;
  Stat source, target;
  if (!log || lstat(from, &source)) return call();
  bool replaces = logs_target && !lstat(to, &target), exchanges = flags & RENAME_EXCHANGE;
  if (replaces && ((flags & RENAME_NOREPLACE) || key_of(source) == key_of(target))) return call();
  if (is_needed(from) || (logs_source && !log.keep_parent(from)) || (logs_target && !log.keep_parent(to)))
    return refuse(from);
  if (replaces && !(exchanges ? log.keep_tree(to, from, target, true, logs_source) : log.keep_name(to, target, true))) return refuse(to);
  if (!log.keep_tree(from, to, source, logs_source, logs_target)) return log.give_back(to), refuse(from);
  int result = call();
  if (result) log.give_back(to);
  else if (replaces && !exchanges) log.removed(to, target);
  return result;
}

// `call` changes a file without a descriptor that stays open.
template <typename Call>
int changing(int at, const char* name, bool follows_link, Write write, Call call) {
  Path path;
  if (!find(path, at, name, follows_link)) return call();
  Log log;
  Stat file;
  if (!log || lstat(path, &file)) return call();
  if (S_ISDIR(file.st_mode) && !log.keep_folder(path)) return refuse(path);
  if (!S_ISREG(file.st_mode)) return call();
  if (!log.keep_contents(path, file, write)) return refuse(path);
  int result = call(), error = errno;
  // Closing any descriptor of a file drops the process's locks on it, so none is opened beside the program's own.
  if (int reader = has_writer(file) ? -1 : raw_open(path, O_RDONLY); reader >= 0) log.seal(reader), raw_close(reader);
  return errno = error, result;
}

int truncate_open_file(int descriptor, off_t size) {
  auto call = [&] { return NEXT(ftruncate64)(descriptor, size); };
  Path path;
  Stat file;
  bool lacks_copy = is_writer(descriptor, file, true) && path.of_descriptor(descriptor);  // as one that appends does
  return lacks_copy ? changing(AT_FDCWD, path, false, Write::Anywhere, call) : call();
}

int truncate_file(const char* name, off_t size) {
  return changing(AT_FDCWD, name, true, size ? Write::Anywhere : Write::Truncate, [&] { return NEXT(truncate64)(name, size); });
}

// What goes through the copy, perhaps in another program, is not counted.
int duplicated(int descriptor, int copy) {
  if (Stat file; copy >= 0 && is_writer(descriptor, file, true))
    if (Log log; log) log.record(Event::Uncounted, file);
  return copy;
}

void start(const char* folder) {
  Path path;
  undo_folder.text[0] = 0;
  int file = folder && path.print(0, "%s/paths", folder) ? raw_open(path, O_RDONLY) : -1;
  if (file < 0) return;
  memset(left_alone, 0, sizeof left_alone);
  bool is_read = read(file, left_alone, sizeof left_alone - 2) > 0;
  raw_close(file);
  // The file has the project, and then the outputs.
  project.print(0, "%s", left_alone);
  memmove(left_alone, left_alone + strlen(project) + 1, sizeof left_alone - strlen(project) - 1);
  if (is_read) undo_folder.print(0, "%s", folder);
}

// Not a constructor function, which would run before the paths are constructed.
[[maybe_unused]] const bool is_started = (start(getenv("MEMLEAK_UNDO_LOG")), true);

}  // namespace

// libc's headers declare these, so each is defined under another name.
#define WRAPPER(result, name, parameters, ...)                                  \
  [[gnu::visibility("default")]] result wrapper_of_##name parameters asm(#name); \
  result wrapper_of_##name parameters { __VA_ARGS__; }
#define WRAPPERS(result, name, ...) WRAPPER(result, name, __VA_ARGS__) WRAPPER(result, name##64, __VA_ARGS__)
#define MODE_AFTER(flags) ({ va_list rest; va_start(rest, flags); mode_t mode = va_arg(rest, mode_t); va_end(rest); mode; })
using Name = const char*;
constexpr int kHere = AT_FDCWD;

WRAPPERS(int, open, (Name name, int flags, ...), return open_at(kHere, name, flags, MODE_AFTER(flags)))
WRAPPERS(int, openat, (int at, Name name, int flags, ...), return open_at(at, name, flags, MODE_AFTER(flags)))
WRAPPER(int, __open_2, (Name name, int flags), return open_at(kHere, name, flags, 0))
WRAPPER(int, __open64_2, (Name name, int flags), return open_at(kHere, name, flags, 0))
WRAPPER(int, __openat_2, (int at, Name name, int flags), return open_at(at, name, flags, 0))
WRAPPER(int, __openat64_2, (int at, Name name, int flags), return open_at(at, name, flags, 0))
WRAPPERS(int, creat, (Name name, mode_t mode), return open_at(kHere, name, O_WRONLY | O_CREAT | O_TRUNC, mode))
WRAPPERS(FILE*, fopen, (Name name, Name mode), return opening_stream(name, mode, [&] { return NEXT(fopen64)(name, mode); }))
WRAPPERS(FILE*, freopen, (Name name, Name mode, FILE* old),
         return opening_stream(name, mode, [&] { return NEXT(freopen64)(name, mode, old); }))
WRAPPER(int, close, (int descriptor), return closing(descriptor, [&] { return NEXT(close)(descriptor); }))
WRAPPER(int, fclose, (FILE* stream), return closing(fileno(stream), [&] { return NEXT(fclose)(stream); }))
WRAPPER(int, dup2, (int descriptor, int copy), return duplicated(descriptor, NEXT(dup2)(descriptor, copy)))
WRAPPER(int, dup3, (int descriptor, int copy, int flags), return duplicated(descriptor, NEXT(dup3)(descriptor, copy, flags)))

// A log may have other writers, and only the count tells the program's lines from theirs.
WRAPPER(ssize_t, write, (int descriptor, const void* data, size_t size), {
  ssize_t written = NEXT(write)(descriptor, data, size);
  if (Stat file; written > 0 && is_writer(descriptor, file, true))
    if (Log log; log) file.st_size = written, log.record(Event::Appended, file);
  return written;
})

WRAPPERS(int, mkstemp, (char* pattern), return make_temporary(pattern, 0, 0))
WRAPPERS(int, mkostemp, (char* pattern, int flags), return make_temporary(pattern, 0, flags))
WRAPPERS(int, mkstemps, (char* pattern, int suffix), return make_temporary(pattern, suffix, 0))
WRAPPERS(int, mkostemps, (char* pattern, int suffix, int flags), return make_temporary(pattern, suffix, flags))
WRAPPER(char*, mkdtemp, (char* pattern),
        return making(kHere, pattern, [&] { return NEXT(mkdtemp)(pattern) ? 0 : -1; }) ? nullptr : pattern)
WRAPPER(int, mkdir, (Name name, mode_t mode), return making(kHere, name, [&] { return NEXT(mkdir)(name, mode); }))
WRAPPER(int, mkdirat, (int at, Name name, mode_t mode), return making(at, name, [&] { return NEXT(mkdirat)(at, name, mode); }))
WRAPPER(int, symlink, (Name to, Name name), return making(kHere, name, [&] { return NEXT(symlink)(to, name); }))
WRAPPER(int, symlinkat, (Name to, int at, Name name), return making(at, name, [&] { return NEXT(symlinkat)(to, at, name); }))
WRAPPER(int, link, (Name from, Name name), return make_link(kHere, from, kHere, name, 0))
WRAPPER(int, linkat, (int from_at, Name from, int at, Name name, int flags), return make_link(from_at, from, at, name, flags))

WRAPPER(int, unlink, (Name name), return remove_at(kHere, name, 0))
WRAPPER(int, unlinkat, (int at, Name name, int flags), return remove_at(at, name, flags))
WRAPPER(int, rmdir, (Name name), return remove_at(kHere, name, AT_REMOVEDIR))
WRAPPER(int, remove, (Name name), return !remove_at(kHere, name, 0) ? 0 : errno == EISDIR ? remove_at(kHere, name, AT_REMOVEDIR) : -1)
WRAPPER(int, rename, (Name from, Name to), return rename_at(kHere, from, kHere, to, 0))
WRAPPER(int, renameat, (int from_at, Name from, int to_at, Name to), return rename_at(from_at, from, to_at, to, 0))
WRAPPER(int, renameat2, (int from_at, Name from, int to_at, Name to, unsigned flags), return rename_at(from_at, from, to_at, to, flags))

#define METADATA(at, name, follows_link, ...) return changing(at, name, follows_link, Write::Metadata, [&] { return __VA_ARGS__; })
WRAPPERS(int, truncate, (Name name, off_t size), return truncate_file(name, size))
WRAPPERS(int, ftruncate, (int descriptor, off_t size), return truncate_open_file(descriptor, size))
WRAPPER(int, chmod, (Name name, mode_t mode), METADATA(kHere, name, true, NEXT(chmod)(name, mode)))
WRAPPER(int, fchmodat, (int at, Name name, mode_t mode, int flags),
        METADATA(at, name, !(flags & AT_SYMLINK_NOFOLLOW), NEXT(fchmodat)(at, name, mode, flags)))
WRAPPER(int, utime, (Name name, const utimbuf* times), METADATA(kHere, name, true, NEXT(utime)(name, times)))
WRAPPER(int, utimes, (Name name, const timeval* times), METADATA(kHere, name, true, NEXT(utimes)(name, times)))
WRAPPER(int, utimensat, (int at, Name name, const timespec* times, int flags),
        METADATA(at, name, !(flags & AT_SYMLINK_NOFOLLOW), NEXT(utimensat)(at, name, times, flags)))

extern "C" {

// Logs this process's own changes in a folder from now on, or nowhere.
[[gnu::visibility("default")]] void memleak_undo_start(const char* folder) { start(folder); }
[[gnu::visibility("default")]] int memleak_undo_attach() { return attach(); }
}
