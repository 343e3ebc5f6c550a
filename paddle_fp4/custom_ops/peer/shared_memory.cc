#include "shared_memory.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <fstream>
#include <random>
#include <system_error>

namespace fp4::peer {
namespace {

[[noreturn]] void throw_errno(const std::string& what, int error = errno) {
  throw std::system_error(error, std::generic_category(), what);
}

std::string segment_name(uint64_t token) { return "paddle_fp4-" + std::to_string(token); }

std::string read_link(const std::string& path) {
  char target[256];
  const ssize_t length = readlink(path.c_str(), target, sizeof target);
  if (length < 0) throw_errno("can't read " + path);
  return {target, size_t(length)};
}

std::string first_line(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

}  // namespace

Segment::Segment(int64_t bytes) : is_owner_(true), bytes_(bytes) {
  std::random_device random;
  const uint64_t token = uint64_t(random()) << 32 | random();
  const int descriptor = memfd_create(segment_name(token).c_str(), MFD_CLOEXEC);
  if (descriptor < 0) throw_errno("can't create shared memory");
  address_ = {getpid(), descriptor, token};
  if (fchmod(descriptor, S_IRUSR | S_IWUSR) || ftruncate(descriptor, bytes)) {
    const int error = errno;
    close(descriptor);
    throw_errno("can't reserve " + std::to_string(bytes) + " bytes of shared memory", error);
  }
  map(descriptor);
}

Segment::Segment(const SegmentAddress& address) : address_(address), is_owner_(false) {
  const std::string path =
      "/proc/" + std::to_string(address.process) + "/fd/" + std::to_string(address.descriptor);
  if (read_link(path).find(segment_name(address.token)) == std::string::npos) {
    throw std::runtime_error(path + " is not the other rank's shared memory");
  }
  const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) throw_errno("can't open " + path);
  struct stat status{};
  fstat(descriptor, &status);
  bytes_ = status.st_size;
  map(descriptor);
  close(descriptor);
}

void Segment::map(int descriptor) {
  data_ = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (data_ == MAP_FAILED) {
    const int error = errno;
    close(descriptor);
    throw_errno("can't map shared memory", error);
  }
  madvise(data_, bytes_, MADV_DONTFORK);  // a data loader's workers have no use for it
}

Segment::~Segment() {
  munmap(data_, bytes_);
  if (is_owner_) close(address_.descriptor);
}

std::string host_identity() {
  return first_line("/proc/sys/kernel/random/boot_id") + "/" + read_link("/proc/self/ns/pid");
}

bool is_running(pid_t process) {
  if (kill(process, 0) && errno == ESRCH) return false;
  // "PID (NAME) STATE ...": a process that has ended stays a zombie until its parent asks for it.
  const std::string status = first_line("/proc/" + std::to_string(process) + "/stat");
  const size_t name_end = status.rfind(") ");
  return name_end == std::string::npos || status[name_end + 2] != 'Z';
}

void raise_flag(Flag& flag, uint32_t value) {
  flag.store(value);
  syscall(SYS_futex, &flag, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void wait_for_flag(const Flag& flag, uint32_t value, const std::function<void()>& check) {
  using namespace std::chrono;
  // Ranks in step arrive within microseconds, which is less than a sleeping core takes to wake.
  const auto stop_yielding = steady_clock::now() + microseconds(100);
  while (!has_reached(flag, value) && steady_clock::now() < stop_yielding) sched_yield();
  for (uint32_t seen = flag.load(); int32_t(seen - value) < 0; seen = flag.load()) {
    const timespec pause{0, 20'000'000};
    syscall(SYS_futex, &flag, FUTEX_WAIT, seen, &pause, nullptr, 0);
    if (!has_reached(flag, value)) check();
  }
}

}  // namespace fp4::peer
