// The undo log: each original is kept, and a record written, before the call that changes it.
// history.py reads the records, and decides what they mean.
#pragma once
#include <errno.h>
#include <linux/fs.h>
#include <signal.h>
#include <stdint.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>
#include <time.h>

#include "paths.h"

namespace {

using Stat = struct stat;
// Up to this size a file is copied before it is overwritten, so that it keeps its inode, links and locks.
constexpr off_t kSmallFile = 1 << 20;
// A folder whose own size is above this has thousands of files, and is gone through only once.
constexpr off_t kLargeFolder = 64 << 10;
constexpr uint64_t kSlots = 4096;
constexpr int64_t kStillOpen = -1;

// history.py has the same list.
enum class Event : char {
  Found = 'F',      // what a path had, and its backup
  Before = 'B',     // a file before a change in place, with a copy unless it is only appended to or retimed
  Folder = 'D',     // a folder before its first change
  Made = 'M',       // the program has created it
  Placed = 'P',     // the program is about to give it this name
  Removed = 'R',    // the program has taken this name from it
  Opened = 'O',     // for writing
  Closed = 'C',     // by its last writer, so any later change is another process's
  Appended = 'A',   // the size is that of one write, which is about to be made
  Uncounted = 'U',  // it is appended to by calls that are not seen
  Unseen = 'S',     // new files in this folder may be renamed by calls that are not seen
};
enum class Write { Metadata, Append, Anywhere, Truncate };
enum class Cover : int64_t { None, Noted, Copied, Made };

// What is kept already. It is only a cache: an entry that is pushed out costs one needless backup.
struct Slot {
  uint64_t key;
  Cover cover;
  int64_t size, modified;
};

uint64_t mix(uint64_t word) { return (word ^ word >> 32) * 0x9E3779B97F4A7C15; }
int64_t modified(const Stat& file) { return file.st_mtim.tv_sec * 1000000000LL + file.st_mtim.tv_nsec; }
uint64_t key_of(const Stat& file, const char* path = "") {
  uint64_t key = mix(mix(file.st_dev) ^ file.st_ino);
  while (*path) key = mix(key ^ *path++);
  return key;
}

void take_owner_and_mode(int descriptor, const Stat& of) {
  if (fchown(descriptor, of.st_uid, of.st_gid)) (void)!fchown(descriptor, -1, of.st_gid);
  syscall(SYS_fchmod, descriptor, of.st_mode & 07777);
}

// Access control lists are among these.
void take_attributes(int descriptor, const char* of) {
  char names[1024], value[4096];
  ssize_t end = llistxattr(of, names, sizeof names);
  for (char* name = names; name < names + end; name += strlen(name) + 1)
    if (ssize_t size = lgetxattr(of, name, value, sizeof value); size >= 0)
      fsetxattr(descriptor, name, value, size, 0);
}

// Closing any descriptor of a file drops the process's locks on it, so a `reader` that is open already is used.
bool copy_file(const char* from, const char* to, const Stat& file, int reader) {
  if (Path target; S_ISLNK(file.st_mode))
    return target.read_link(from) && !syscall(SYS_symlinkat, target.text, AT_FDCWD, to);
  int in = reader >= 0 ? reader : raw_open(from, O_RDONLY | O_NOFOLLOW);
  int out = in < 0 ? -1 : raw_open(to, O_WRONLY | O_CREAT | O_EXCL, 0600);
  bool is_whole = out >= 0 && !ioctl(out, FICLONE, in);
  if (struct statvfs disk; out >= 0 && !is_whole) {
    ssize_t sent = -1;
    off_t offset = 0;
    if (!fstatvfs(out, &disk) && disk.f_blocks && disk.f_bavail * disk.f_frsize < uint64_t(file.st_size))
      errno = ENOSPC;
    else
      while ((sent = sendfile(out, in, &offset, 1 << 30)) > 0 || (sent < 0 && errno == EINTR)) {
      }
    is_whole = !sent;
  }
  int error = errno;
  if (out >= 0) {
    timespec times[] = {file.st_atim, file.st_mtim};
    take_owner_and_mode(out, file);
    syscall(SYS_utimensat, out, nullptr, times, 0);
    raw_close(out);
    if (!is_whole) raw_unlink(to);
  }
  if (in >= 0 && in != reader) raw_close(in);
  errno = error;
  return is_whole;
}

thread_local bool is_logging = false;  // a signal handler would wait for its own thread's lock

// One change. While it exists, no other thread or process of the job makes one.
class Log {
 public:
  Log() {
    Path path;
    if (is_logging || !*undo_folder.text) return;
    is_logging = is_on_ = true;
    path.print(0, "%s/records", undo_folder.text);
    records_ = raw_open(path, O_WRONLY | O_APPEND);
    if (records_ < 0 && errno == ENOENT) release();  // the run is over
    if (records_ < 0) return;
    while (flock(records_, LOCK_EX) && errno == EINTR) {
    }
    path.print(0, "%s/slots", undo_folder.text);
    slots_ = raw_open(path, O_RDWR);
  }
  ~Log() { release(); }
  explicit operator bool() const { return is_on_; }

  void release() {
    int error = errno;
    if (records_ >= 0) flock(records_, LOCK_UN), raw_close(records_);  // a forked child may share the lock
    if (slots_ >= 0) raw_close(slots_);
    if (is_on_) is_logging = is_on_ = false;
    records_ = slots_ = -1, errno = error;
  }

  bool record(Event event, const Stat& file, const char* path = "", const char* backup = "") {
    char text[2 * PATH_MAX + 128];
    long size =
        snprintf(text, sizeof text, "%c %lu %lu %u %lu %ld %ld%c%s%c%s", char(event), file.st_dev, file.st_ino,
                 file.st_mode, (unsigned long)file.st_nlink, file.st_size, modified(file), 0, path, 0, backup) +
        1;
    if (records_ < 0) return errno = EMFILE, false;
    long written = syscall(SYS_write, records_, text, size);
    if (written > 0 && written < size) {  // half a record would spoil the next
      syscall(SYS_ftruncate, records_, lseek(records_, 0, SEEK_END) - written);
      errno = ENOSPC;
    }
    return written == size;
  }

  bool made(const char* path, const Stat& file) {
    if (!S_ISDIR(file.st_mode)) set({key_of(file), Cover::Made, kStillOpen, 0});
    return record(Event::Made, file, path);
  }

  void removed(const char* path, const Stat& file) {
    if (file.st_nlink == 1 && get(key_of(file)).key)
      set({key_of(file), Cover::None, 0, 0});  // inodes are used again
    record(Event::Removed, file, path);
  }

  // Notes what a file is like, unless it is open for writing anywhere. Only then can it get a read lease.
  void seal(int reader) {
    fcntl(reader, F_SETSIG, SIGURG);  // a broken lease must not end the process
    if (fcntl(reader, F_SETLEASE, F_RDLCK)) return;
    done_with(reader);
    fcntl(reader, F_SETLEASE, F_UNLCK);
  }

  void done_with(int descriptor) {
    if (Stat file; !fstat(descriptor, &file) && file.st_nlink && record(Event::Closed, file))
      if (Slot slot = get(key_of(file)); slot.key) set({slot.key, slot.cover, file.st_size, modified(file)});
  }

  bool keep_folder(const char* path) {
    Stat folder;
    if (stat(path, &folder) || get(key_of(folder, path)).key) return true;
    return record(Event::Folder, folder, path) && set({key_of(folder, path), Cover::Noted, 0, 0});
  }

  bool keep_parent(const Path& path) {
    Path parent;
    return parent.to_parent_of(path), keep_folder(parent);
  }

  // Call before a name is taken from a file. Without hard links, a file that `goes` is moved away and an empty
  // one takes its place: call `give_back` if the change then fails.
  bool keep_name(const Path& path, const Stat& file, bool goes, bool may_copy = true) {
    if (S_ISDIR(file.st_mode)) return keep_folder(path) && record(Event::Found, file, path);
    if (!S_ISREG(file.st_mode) && !S_ISLNK(file.st_mode)) return true;
    Slot kept = {key_of(file, path), Cover::Noted, file.st_size, modified(file)}, known = get(kept.key);
    if (cover_of(file) == Cover::Made || !memcmp(&known, &kept, sizeof kept)) return true;
    Path backup;
    if (in_store(backup, path, file, [&] { return raw_link(path, backup); }))
      return record(Event::Found, file, path, backup) && set(kept);
    auto move = [&] { return record(Event::Found, file, path, backup) && raw_rename(path, backup); };
    if (goes && in_store(backup, path, file, move)) {
      moved_ = backup;
      return make_empty(path, backup, file), true;
    }
    if (!may_copy) return true;
    return copy(backup, path, file) && record(Event::Found, file, path, backup) && set(kept);
  }

  void give_back(const Path& path) {
    int error = errno;
    if (*moved_.text) raw_rename(moved_, path);
    errno = error;
  }

  // Call before a regular file is changed in place.
  bool keep_contents(const Path& path, const Stat& file, Write write, int reader = -1) {
    Cover cover = cover_of(file), needed = write >= Write::Anywhere ? Cover::Copied : Cover::Noted;
    if (cover >= needed) return set({key_of(file), cover, kStillOpen, 0}), record(Event::Opened, file);
    if (write == Write::Truncate && file.st_size > kSmallFile && swap_for_empty(path, file)) return true;
    Path backup;
    if (needed == Cover::Copied && !copy(backup, path, file, reader)) return false;
    return record(Event::Before, file, path, backup) && set({key_of(file), needed, kStillOpen, 0});
  }

  // Call before a file, or a folder with all that is in it, is renamed.
  bool keep_tree(Path& from, Path& to, const Stat& file, bool logs_source, bool logs_target) {
    Stat moved = file;
    ++moved.st_nlink;  // it lives on
    if (logs_source && !(keep_name(from, file, false) && record(Event::Removed, moved, from))) return false;
    if (logs_target && !record(Event::Placed, file, to)) return false;
    size_t from_end = strlen(from), to_end = strlen(to);
    return !S_ISDIR(file.st_mode) || for_each_name(from, [&](const char* name) {
      Stat member;
      bool is_kept = from.print(from_end, "/%s", name) && to.print(to_end, "/%s", name) &&
                     (lstat(from, &member) || keep_tree(from, to, member, logs_source, logs_target));
      from.text[from_end] = to.text[to_end] = 0;
      return is_kept;
    });
  }

  // Rust's tempfile crate, with which safetensors saves, renames by a bare system call. Which neighbour its
  // file will replace is not known, so each gets a link.
  bool keep_neighbours(const Path& temporary) {
    Path parent, path;
    Stat folder, file;
    parent.to_parent_of(temporary);
    if (stat(parent, &folder) || (folder.st_size > kLargeFolder && get(key_of(folder, "*")).key)) return true;
    bool is_kept = record(Event::Unseen, folder, parent) && for_each_name(parent, [&](const char* name) {
                     if (!path.print(0, "%s/%s", parent.text, name) || lstat(path, &file) || S_ISDIR(file.st_mode))
                       return true;
                     return keep_name(path, file, false, strstr(name, ".safetensors"));
                   });
    return is_kept && set({key_of(folder, "*"), Cover::Noted, 0, 0});
  }

 private:
  bool is_on_ = false;
  int records_ = -1, slots_ = -1;
  Path moved_;

  static off_t offset_of(uint64_t key) { return (key >> 32) % kSlots * sizeof(Slot); }
  Slot get(uint64_t key) {
    Slot slot;
    return pread(slots_, &slot, sizeof slot, offset_of(key)) == sizeof slot && slot.key == key ? slot : Slot{};
  }
  bool set(Slot slot) { return (void)!pwrite(slots_, &slot, sizeof slot, offset_of(slot.key)), true; }

  // A file that another process has changed since is an original again.
  Cover cover_of(const Stat& file) {
    Slot slot = get(key_of(file));
    bool is_same = slot.size == kStillOpen || (slot.size == file.st_size && slot.modified == modified(file));
    return is_same ? slot.cover : Cover::None;
  }

  static bool name_backup(Path& backup, size_t offset, const Path& path) {
    timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return backup.print(offset, "/%.100s.%lx%08lx", path.name(), now.tv_sec, now.tv_nsec);
  }

  // Links and renames stay within one mount. On another, the backups go to the highest folder that takes them.
  template <typename Keep>
  bool in_store(Path& backup, const Path& path, const Stat& file, Keep keep) {
    backup.print(0, "%s/originals", undo_folder.text);
    if (name_backup(backup, strlen(backup), path) && keep()) return true;
    Path run;
    run.to_parent_of(undo_folder);
    for (const char* end = path.text; errno == EXDEV && end; end = strchr(end + 1, '/')) {
      Stat folder;
      backup.print(0, "%.*s/", int(end - path.text), path.text);
      if (!stat(backup, &folder) && folder.st_dev == file.st_dev &&
          backup.print(strlen(backup), "%s.originals", run.name())) {
        size_t length = strlen(backup);
        bool is_new = !syscall(SYS_mkdirat, AT_FDCWD, backup.text, 0700);
        if (name_backup(backup, length, path) && keep()) return true;
        backup.text[length] = 0;
        if (is_new) raw_unlink(backup, AT_REMOVEDIR);
      }
      errno = EXDEV;
    }
    return false;
  }

  bool copy(Path& backup, const Path& path, const Stat& file, int reader = -1) {
    backup.print(0, "%s/originals", undo_folder.text);
    return name_backup(backup, strlen(backup), path) && copy_file(path, backup, file, reader);
  }

  bool make_empty(const char* path, const char* original, const Stat& like) {
    Stat file;
    int descriptor = raw_open(path, O_WRONLY | O_CREAT | O_EXCL, 0600);
    if (descriptor < 0) return false;
    take_owner_and_mode(descriptor, like);
    take_attributes(descriptor, original);
    bool is_logged = !fstat(descriptor, &file) && made(path, file);
    raw_close(descriptor);
    return is_logged;
  }

  // Truncating would destroy a large file's data, so the program gets a new file under its name.
  bool swap_for_empty(const Path& path, const Stat& file) {
    Path empty;
    Stat fresh;
    empty.print(0, "%.*s.memleak-%d.tmp", int(path.name() - path.text), path.text, getpid());
    bool is_swapped = keep_parent(path) && make_empty(empty, path, file) && !lstat(empty, &fresh) &&
                      record(Event::Placed, fresh, path) && keep_name(path, file, true) && raw_rename(empty, path);
    if (is_swapped) record(Event::Removed, file, path);
    else give_back(path), raw_unlink(empty);
    return is_swapped;
  }
};

}  // namespace
