// Stands in front of libc's calls that change a file. library.py builds and preloads it.
#include <spawn.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <utime.h>

#include "changes.h"

// libc's headers declare these, so each is defined under another name.
#define WRAPPER(result, name, parameters, ...)                                   \
  [[gnu::visibility("default")]] result wrapper_of_##name parameters asm(#name); \
  result wrapper_of_##name parameters { __VA_ARGS__; }
#define WRAPPERS(result, name, ...)  \
  WRAPPER(result, name, __VA_ARGS__) \
  WRAPPER(result, name##64, __VA_ARGS__)
#define ARGUMENT_AFTER(last, T) \
  ({                            \
    va_list rest;               \
    va_start(rest, last);       \
    T value = va_arg(rest, T);  \
    va_end(rest);               \
    value;                      \
  })
using Name = const char*;
constexpr int kHere = AT_FDCWD;

WRAPPERS(int, open, (Name name, int flags, ...), return open_at(kHere, name, flags, ARGUMENT_AFTER(flags, mode_t)))
WRAPPERS(int, openat, (int at, Name name, int flags, ...),
         return open_at(at, name, flags, ARGUMENT_AFTER(flags, mode_t)))
WRAPPER(int, __open_2, (Name name, int flags), return open_at(kHere, name, flags, 0))
WRAPPER(int, __open64_2, (Name name, int flags), return open_at(kHere, name, flags, 0))
WRAPPER(int, __openat_2, (int at, Name name, int flags), return open_at(at, name, flags, 0))
WRAPPER(int, __openat64_2, (int at, Name name, int flags), return open_at(at, name, flags, 0))
WRAPPERS(int, creat, (Name name, mode_t mode), return open_at(kHere, name, O_WRONLY | O_CREAT | O_TRUNC, mode))
WRAPPERS(FILE*, fopen, (Name name, Name mode),
         return opening_stream(name, mode, [&] { return NEXT(fopen64)(name, mode); }))
WRAPPERS(FILE*, freopen, (Name name, Name mode, FILE* old),
         return opening_stream(name, mode, [&] { return NEXT(freopen64)(name, mode, old); }))
WRAPPER(int, close, (int descriptor), return closing(descriptor, [&] { return NEXT(close)(descriptor); }))
WRAPPER(int, fclose, (FILE * stream), return closing(fileno(stream), [&] { return NEXT(fclose)(stream); }))

// A log may have other writers, and only the count tells the program's lines from theirs.
WRAPPER(ssize_t, write, (int descriptor, const void* data, size_t size), {
  if (Stat file; is_writer(descriptor, file, Use::Appends) && !is_on_signal_stack()) count_appended(file, size);
  return updating(descriptor, Use::Database, [&] { return NEXT(write)(descriptor, data, size); });
})
WRAPPERS(ssize_t, pwrite, (int descriptor, const void* data, size_t size, off_t at), stop_counting(descriptor);
         return updating(descriptor, Use::Database, [&] { return NEXT(pwrite64)(descriptor, data, size, at); }))
WRAPPER(ssize_t, writev, (int descriptor, const iovec* parts, int count), stop_counting(descriptor);
        return NEXT(writev)(descriptor, parts, count))
WRAPPER(FILE*, fdopen, (int descriptor, Name mode), stop_counting(descriptor);
        return NEXT(fdopen)(descriptor, mode))
WRAPPER(int, dup, (int descriptor), stop_counting(descriptor); return NEXT(dup)(descriptor))
WRAPPER(int, dup2, (int descriptor, int copy), stop_counting(descriptor); return NEXT(dup2)(descriptor, copy))
WRAPPER(int, dup3, (int descriptor, int copy, int flags), stop_counting(descriptor);
        return NEXT(dup3)(descriptor, copy, flags))
WRAPPERS(int, fcntl, (int descriptor, int command, ...), {
  if (command == F_DUPFD || command == F_DUPFD_CLOEXEC) stop_counting(descriptor);
  return NEXT(fcntl)(descriptor, command, ARGUMENT_AFTER(command, void*));
})

#define LOGGED_CHILD(given, ...) return with_logging(given, [&](List environment) { return __VA_ARGS__; })
#define SPAWN(function)                                                                                         \
  WRAPPER(int, function,                                                                                        \
          (pid_t * pid, Name name, const posix_spawn_file_actions_t* actions, const posix_spawnattr_t* options, \
           List arguments, List given),                                                                         \
          LOGGED_CHILD(given, NEXT(function)(pid, name, actions, options, arguments, environment)))
WRAPPER(int, execve, (Name name, List arguments, List given),
        LOGGED_CHILD(given, NEXT(execve)(name, arguments, environment)))
WRAPPER(int, execv, (Name name, List arguments), LOGGED_CHILD(environ, NEXT(execve)(name, arguments, environment)))
WRAPPER(int, execvpe, (Name name, List arguments, List given),
        LOGGED_CHILD(given, NEXT(execvpe)(name, arguments, environment)))
WRAPPER(int, execvp, (Name name, List arguments),
        LOGGED_CHILD(environ, NEXT(execvpe)(name, arguments, environment)))
SPAWN(posix_spawn)
SPAWN(posix_spawnp)

WRAPPERS(int, mkstemp, (char* pattern), return make_temporary(pattern, 0, 0))
WRAPPERS(int, mkostemp, (char* pattern, int flags), return make_temporary(pattern, 0, flags))
WRAPPERS(int, mkstemps, (char* pattern, int suffix), return make_temporary(pattern, suffix, 0))
WRAPPERS(int, mkostemps, (char* pattern, int suffix, int flags), return make_temporary(pattern, suffix, flags))
WRAPPER(char*, mkdtemp, (char* pattern),
        return making(kHere, pattern, [&] { return NEXT(mkdtemp)(pattern) ? 0 : -1; }) ? nullptr : pattern)
WRAPPER(int, mkdir, (Name name, mode_t mode), return making(kHere, name, [&] { return NEXT(mkdir)(name, mode); }))
WRAPPER(int, mkdirat, (int at, Name name, mode_t mode),
        return making(at, name, [&] { return NEXT(mkdirat)(at, name, mode); }))
WRAPPER(int, symlink, (Name to, Name name), return making(kHere, name, [&] { return NEXT(symlink)(to, name); }))
WRAPPER(int, symlinkat, (Name to, int at, Name name),
        return making(at, name, [&] { return NEXT(symlinkat)(to, at, name); }))
WRAPPER(int, link, (Name from, Name name), return make_link(kHere, from, kHere, name, 0))
WRAPPER(int, linkat, (int from_at, Name from, int at, Name name, int flags),
        return make_link(from_at, from, at, name, flags))

WRAPPER(int, unlink, (Name name), return remove_at(kHere, name, 0))
WRAPPER(int, unlinkat, (int at, Name name, int flags), return remove_at(at, name, flags))
WRAPPER(int, rmdir, (Name name), return remove_at(kHere, name, AT_REMOVEDIR))
WRAPPER(int, remove, (Name name),
        return !remove_at(kHere, name, 0) ? 0
               : errno == EISDIR          ? remove_at(kHere, name, AT_REMOVEDIR)
                                          : -1)
WRAPPER(int, rename, (Name from, Name to), return rename_at(kHere, from, kHere, to, 0))
WRAPPER(int, renameat, (int from_at, Name from, int to_at, Name to), return rename_at(from_at, from, to_at, to, 0))
WRAPPER(int, renameat2, (int from_at, Name from, int to_at, Name to, unsigned flags),
        return rename_at(from_at, from, to_at, to, flags))

#define METADATA(at, name, follows_link, ...) \
  return changing(at, name, follows_link, Write::Metadata, [&] { return __VA_ARGS__; })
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
