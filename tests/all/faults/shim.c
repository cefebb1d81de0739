// Loaded into the process under test with LD_PRELOAD, to make the system fail it.
//
// While the working folder has a file `fault`, its one line is a rule:
//   write ERRNO TEXT   Writes fail to files whose path has TEXT in it. The first few bytes still land, as on a disk that fills.
//   sync ERRNO TEXT    Syncs of such files fail.
//   clock SECONDS -    The wall clock is that far ahead.
// Each sync that succeeds adds a line to the file `synced`: the file's inode, its time of birth, and the length that is now durable.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// The number of the rule if it is of this kind, and for this file unless `fd` is -1. Else 0.
static int rule(const char *kind, int fd) {
  char line[256] = {0}, found[16], text[200], link[32], path[4096] = {0};
  int number, before = errno, file = open("fault", O_RDONLY | O_CLOEXEC);
  errno = before;
  if (file < 0) return 0;
  ssize_t length = read(file, line, sizeof line - 1);
  close(file);
  if (length <= 0 || sscanf(line, "%15s %d %199s", found, &number, text) != 3 || strcmp(found, kind)) return 0;
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  return fd < 0 || (readlink(link, path, sizeof path - 1) > 0 && strstr(path, text)) ? number : 0;
}

static int fail(int number) {
  errno = number;
  return -1;
}

ssize_t write(int fd, const void *bytes, size_t length) {
  int number = rule("write", fd);
  return number && length < 64 ? fail(number) : syscall(SYS_write, fd, bytes, number ? length / 2 : length);
}

ssize_t pwrite64(int fd, const void *bytes, size_t length, off64_t offset) {
  int number = rule("write", fd);
  return number ? fail(number) : syscall(SYS_pwrite64, fd, bytes, length, offset);
}

static int noted_sync(long call, int fd) {
  struct statx file;
  int number = rule("sync", fd);
  if (number) return fail(number);
  if (statx(fd, "", AT_EMPTY_PATH, STATX_BASIC_STATS | STATX_BTIME, &file) || syscall(call, fd)) return -1;
  unsigned long long born = file.stx_mask & STATX_BTIME ? file.stx_btime.tv_sec * 1000000000ULL + file.stx_btime.tv_nsec : 0;
  char line[96];
  int length = snprintf(line, sizeof line, "%llu %llu %llu\n", file.stx_ino, born, file.stx_size);
  int journal = open("synced", O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644);
  syscall(SYS_write, journal, line, length);
  return close(journal);
}

int fsync(int fd) { return noted_sync(SYS_fsync, fd); }

int fdatasync(int fd) { return noted_sync(SYS_fdatasync, fd); }

int clock_gettime(clockid_t clock, struct timespec *time) {
  if (syscall(SYS_clock_gettime, clock, time)) return -1;
  if (clock == CLOCK_REALTIME) time->tv_sec += rule("clock", -1);
  return 0;
}
