// Device memory that remembers, for each byte, which threads touched it last and when.
#pragma once
#include <cstddef>
#include <cstdint>
#include <vector>

namespace emulator {

// When, and by which thread, an access was made.
struct Stamp {
  uint32_t epoch;       // advances at each launch, block and __syncthreads; 0 is never
  uint16_t thread;
  uint16_t warp_epoch;  // advances at each __syncwarp
};

struct Clock {
  Stamp now;
  uint32_t launch_began, block_began;
};
extern Clock clock;

enum class Space { kGlobal, kManaged, kShared };

class Allocation {
 public:
  Allocation(size_t size, Space space);
  ~Allocation();

  // The allocation that `address` is in or close to, if any.
  static Allocation* near(const void* address);

  bool contains(const void* address, size_t count) const;
  void note_host_write(const void* address, size_t count);
  // These fail the launch if the running thread may not make the access.
  void check_read(const char* address, size_t count);
  void check_write(const char* address, size_t count);
  void note_copy_in_flight(const char* address, size_t count, bool is_in_flight);

  const size_t size;
  const Space space;
  char* const start;

 private:
  struct History {
    Stamp write, read, other_read;
    bool is_in_flight;
  };
  struct Histories {
    History *first, *last;
    History* begin() const { return first; }
    History* end() const { return last; }
  };

  Histories histories(const char* address, size_t count);
  bool is_written(const History& history) const;
  bool may_overlap(Stamp earlier) const;
  [[noreturn]] void refuse(const char* fault, const char* address) const;

  // One history serves 2^grain bytes, until an access splits such a group.
  int grain_ = 2;
  std::vector<History> histories_;

  friend void settle_overwrite();
};

// Checks an access by the running thread. Its own stack and its module's constants are not device memory, and pass.
void check_access(const void* address, size_t count, bool is_write);

// Threads may store one same value to one place with no barrier between them. A store is announced before it is made,
// so its value is compared afterwards: at the thread's next access, or here, when it stops running.
void settle_overwrite();

}  // namespace emulator
