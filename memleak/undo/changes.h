// What each kind of call has to log. A change whose original cannot be kept is refused.
#pragma once
#include <signal.h>

#include <pthread.h>

#include "attach.h"
#include "children.h"
#include "log.h"

#define NEXT(name)                                        \
  ([] {                                                   \
    static void* function;                                \
    if (!function) function = next_function(#name);       \
    return reinterpret_cast<decltype(&::name)>(function); \
  }())

namespace {

enum class Use { Any, Appends, Database };

// A descriptor that was opened for writing. Not every close is seen, so the inode is checked on each use.
struct Writer {
  ino_t inode;
  Use use;
} writers[4096];

Writer* slot_of(int descriptor) {
  return size_t(descriptor) < sizeof writers / sizeof *writers ? writers + descriptor : nullptr;
}

bool is_writer(int descriptor, Stat& file, Use use = Use::Any) {
  Writer* writer = slot_of(descriptor);
  return writer && writer->inode && (use == Use::Any || use == writer->use) && !fstat(descriptor, &file) &&
         file.st_ino == writer->inode;
}

int refuse(const char* path) {
  int error = errno;
  char line[PATH_MAX + 256];
  const char* format =
      "memleak: A change to %s was refused, since it could not be undone: %s. --write-files lets it through.\n";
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
  const char* store = strstr(path, run.name());  // on another disk
  errno = EBUSY;
  return is_within(path, run) || is_within(run, path) ||
         (store && is_within(store + strlen(run.name()), ".originals"));
}

bool is_rust_temporary(const Path& path) { return !strncmp(path.name(), ".tmp", 4) && strlen(path.name()) == 10; }

void track(int descriptor, const Stat& file, Use use = Use::Any) {
  if (Writer* writer = slot_of(descriptor)) *writer = {file.st_ino, use};
}

// Several programs have an SQLite database open at once, and SQLite writes by pwrite alone. So each write is
// logged as if the file were opened for it, and the rows of other programs are told from this one's.
bool is_database(int descriptor) {
  char head[16];
  return slot_of(descriptor) && pread(descriptor, head, sizeof head, 0) == sizeof head &&
         !memcmp(head, "SQLite format 3", sizeof head);
}
constexpr int kAsSqliteOpens = O_RDWR | O_NOFOLLOW;

// `call` opens the file. Writes through stdio stay inside libc, so they cannot be `counted`.
template <typename Call>
int opening(int at, const char* name, int flags, bool is_counted, Call call) {
  auto unlogged = [&] {
    int descriptor = call();
    return track(descriptor, Stat{}), descriptor;
  };
  notice_import(name);
  if (!(flags & (O_ACCMODE | O_CREAT | O_TRUNC)) || (flags & (O_PATH | O_DIRECTORY))) return unlogged();
  Path path;
  if (!find(path, at, name, !(flags & (O_NOFOLLOW | O_EXCL)))) return unlogged();
  Log log;
  Stat file;
  bool exists = !lstat(path, &file), is_writing = flags & (O_ACCMODE | O_TRUNC);
  bool changes =
      exists ? S_ISREG(file.st_mode) && is_writing && !(flags & O_EXCL) && !eaccess(path, W_OK) : flags & O_CREAT;
  if (!log || !changes) return log.release(), unlogged();  // opening a pipe may wait
  Write write = flags & O_TRUNC ? Write::Truncate : flags & O_APPEND ? Write::Append : Write::Anywhere;
  if (exists && write == Write::Anywhere && (flags & kAsSqliteOpens) == kAsSqliteOpens) {
    int descriptor = call();  // which changes nothing yet
    if (descriptor < 0) return descriptor;
    if (is_database(descriptor)) return track(descriptor, file, Use::Database), descriptor;
    if (log.keep_contents(path, file, write, descriptor)) return track(descriptor, file), descriptor;
    return refuse(path), raw_close(descriptor), -1;
  }
  if (exists ? !log.keep_contents(path, file, write)
             : !log.keep_parent(path) || (is_rust_temporary(path) && !log.keep_neighbours(path)))
    return refuse(path);
  int descriptor = call();
  if (descriptor < 0 || fstat(descriptor, &file)) return descriptor;
  if (!exists) log.made(path, file);
  bool appends = exists && write == Write::Append;
  if (appends && !(is_counted && slot_of(descriptor))) log.record(Event::Uncounted, file);
  return track(descriptor, file, appends ? Use::Appends : Use::Any), descriptor;
}

int open_at(int at, const char* name, int flags, mode_t mode) {
  return opening(at, name, flags, true, [&] { return NEXT(openat64)(at, name, flags, mode); });
}

template <typename Call>
FILE* opening_stream(const char* name, const char* mode, Call call) {
  int flags = *mode == 'w' ? O_WRONLY | O_CREAT | O_TRUNC : *mode == 'a' ? O_WRONLY | O_CREAT | O_APPEND : 0;
  for (const char* letter = mode; *letter && *letter != ','; ++letter)
    flags |= *letter == '+' ? O_WRONLY : *letter == 'x' ? O_EXCL : 0;
  FILE* stream = nullptr;
  opening(AT_FDCWD, name, flags, false, [&] { return (stream = call()) ? fileno(stream) : -1; });
  return stream;
}

template <typename Call>
int closing(int descriptor, Call call) {
  Stat file;
  if (is_logging || !is_writer(descriptor, file) || writers[descriptor].use == Use::Database) return call();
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
    if (result > 0) track(result, file);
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
  if (changes && (is_needed(path) || !log.keep_parent(path) || !log.keep_name(path, file, true)))
    return refuse(path);
  // First, so that a kill between the two cannot make it look like another process's doing.
  if (changes) log.removed(path, file);
  int result = NEXT(unlinkat)(at, name, flags);
  if (result) log.give_back(path);
  return result;
}

int rename_at(int from_at, const char* from_name, int to_at, const char* to_name, unsigned flags) {
  auto call = [&] {
    return flags ? NEXT(renameat2)(from_at, from_name, to_at, to_name, flags)
                 : NEXT(renameat)(from_at, from_name, to_at, to_name);
  };
  Path from, to;
  if (!*undo_folder.text || !locate(from, from_at, from_name, false) || !locate(to, to_at, to_name, false))
    return call();
  bool logs_source = !is_left_alone(from), logs_target = !is_left_alone(to);
  if (!logs_source && !logs_target) return call();
  Log log;
  Stat source, target;
  if (!log || lstat(from, &source)) return call();
  bool replaces = logs_target && !lstat(to, &target), exchanges = flags & RENAME_EXCHANGE;
  if (replaces && ((flags & RENAME_NOREPLACE) || key_of(source) == key_of(target))) return call();
  if (is_needed(from) || (logs_source && !log.keep_parent(from)) || (logs_target && !log.keep_parent(to)))
    return refuse(from);
  if (replaces &&
      !(exchanges ? log.keep_tree(to, from, target, true, logs_source) : log.keep_name(to, target, true)))
    return refuse(to);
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
  if (int reader = has_writer(file) ? -1 : raw_open(path, O_RDONLY); reader >= 0)
    log.seal(reader), raw_close(reader);
  return errno = error, result;
}

// `call` writes anywhere in a file that has no copy yet, if its descriptor has this `use`.
template <typename Call>
[[gnu::noinline]] auto keeping_before(int descriptor, Use use, Call call) -> decltype(call()) {
  Stat file;
  Path path;
  Log log;
  bool is_database = use == Use::Database;
  if (!log || !path.of_descriptor(descriptor) || fstat(descriptor, &file)) return call();
  if (!log.keep_contents(path, file, Write::Anywhere, is_database ? descriptor : -1)) return refuse(path);
  auto result = call();
  int error = errno;
  if (is_database) log.done_with(descriptor);
  return errno = error, result;
}

// Signal handlers write too, on a stack that has no room for paths. So those stay out of a wrapper's own frame.
template <typename Call>
auto updating(int descriptor, Use use, Call call) -> decltype(call()) {
  Stat file;
  return is_writer(descriptor, file, use) ? keeping_before(descriptor, use, call) : call();
}

[[gnu::noinline]] void count_appended(Stat& file, size_t size) {
  if (Log log; log) file.st_size = size, log.record(Event::Appended, file);
}

bool is_on_signal_stack() {
  stack_t stack;
  return !sigaltstack(nullptr, &stack) && stack.ss_flags & SS_ONSTACK;
}

int truncate_open_file(int descriptor, off_t size) {
  Use use = slot_of(descriptor) && writers[descriptor].use == Use::Database ? Use::Database : Use::Appends;
  return updating(descriptor, use, [&] { return NEXT(ftruncate64)(descriptor, size); });
}

int truncate_file(const char* name, off_t size) {
  return changing(AT_FDCWD, name, true, size ? Write::Anywhere : Write::Truncate,
                  [&] { return NEXT(truncate64)(name, size); });
}

// Writes through a copy of a descriptor, or through stdio, are not counted.
void stop_counting(int descriptor) {
  if (Stat file; is_writer(descriptor, file, Use::Appends))
    if (Log log; log) log.record(Event::Uncounted, file);
}

void start(const char* folder) {
  Path path, chosen;
  int file =
      folder && chosen.print(0, "%s", folder) && path.print(0, "%s/paths", folder) ? raw_open(path, O_RDONLY) : -1;
  ssize_t size = file < 0 ? 0 : read(file, outputs, sizeof outputs - 2);
  if (file >= 0) raw_close(file);
  if (size <= 0) return void(undo_folder.text[0] = 0);
  outputs[size] = outputs[size + 1] = 0;
  project.print(0, "%s", outputs);
  undo_folder = chosen;
}

bool start_from_environment() {
  Dl_info own;
  if (dladdr(writers, &own)) library = own.dli_fname;
  // Each job is forked, and may have outputs that are new since.
  pthread_atfork(nullptr, nullptr, [] { start(*undo_folder.text ? undo_folder.text : nullptr); });
  return start(getenv(kLogVariable)), true;
}

// Not a constructor function, which would run before the paths are constructed.
[[maybe_unused]] const bool is_started = start_from_environment();

}  // namespace
