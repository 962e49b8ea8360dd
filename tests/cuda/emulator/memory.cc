#include "memory.h"

#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <new>
#include <string>

#include "machine.h"

namespace emulator {

Clock clock = {{1, 0, 0}, 1, 1};

namespace {

// Allocations take whole slots of one reserved range, with an empty slot on each side, and no slot is used twice. So
// an overrun, a use after free and any wild 32-bit index all land where nothing is.
constexpr size_t kSlotSize = size_t{1} << 20;
constexpr size_t kSlotCount = size_t{1} << 20;
constexpr size_t kMarginSlots = size_t{1} << 15;
constexpr size_t kLargestAllocation = size_t{4} << 30;

char* const range = static_cast<char*>(
    mmap(nullptr, kSlotCount * kSlotSize, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
Allocation* owners[kSlotCount];
size_t next_slot = kMarginSlots;

size_t slot_of(const void* address) { return (uintptr_t(address) - uintptr_t(range)) / kSlotSize; }
size_t slots_for(size_t size) { return size / kSlotSize + 3; }

char* reserve(size_t size) {
  if (range == MAP_FAILED || size > kLargestAllocation || next_slot + slots_for(size) > kSlotCount - kMarginSlots)
    throw std::bad_alloc();
  char* start = range + (next_slot + 1) * kSlotSize;
  next_slot += slots_for(size);
  if (mprotect(start, size, PROT_READ | PROT_WRITE)) throw std::bad_alloc();
  return start;
}

void set_owner(const char* start, size_t size, Allocation* owner) {
  for (size_t slot = 0; slot < slots_for(size); ++slot) owners[slot_of(start) - 1 + slot] = owner;
}

struct {
  const char* address;
  std::string before;
} overwrite;

}  // namespace

Allocation::Allocation(size_t size, Space space) : size(size), space(space), start(reserve(size)) {
  set_owner(start, size, this);
  memset(start, 0xff, size);  // what no kernel writes comes back as NaN
  histories_.resize((size >> grain_) + 1);
}

Allocation::~Allocation() {
  set_owner(start, size, nullptr);
  madvise(start, size, MADV_DONTNEED);
  mprotect(start, size, PROT_NONE);
}

Allocation* Allocation::near(const void* address) {
  return slot_of(address) < kSlotCount ? owners[slot_of(address)] : nullptr;
}

bool Allocation::contains(const void* address, size_t count) const {
  size_t offset = uintptr_t(address) - uintptr_t(start);
  return offset <= size && count <= size - offset;
}

void Allocation::note_host_write(const void* address, size_t count) {
  for (History& history : histories(static_cast<const char*>(address), count)) history.write = clock.now;
}

void Allocation::check_read(const char* address, size_t count) {
  if (!contains(address, count)) refuse("out-of-bounds read", address);
  for (History& history : histories(address, count)) {
    if (!is_written(history)) refuse("read of unwritten memory", address);
    if (history.is_in_flight) refuse("race: read before cp.async was waited for", address);
    if (may_overlap(history.write)) refuse("race: read after write", address);
    if (may_overlap(history.read)) history.other_read = history.read;
    history.read = clock.now;
  }
}

void Allocation::check_write(const char* address, size_t count) {
  if (!contains(address, count)) refuse("out-of-bounds write", address);
  for (History& history : histories(address, count)) {
    if (history.is_in_flight && is_written(history)) refuse("race: write before cp.async was waited for", address);
    if (may_overlap(history.read) || may_overlap(history.other_read)) refuse("race: write after read", address);
    if (may_overlap(history.write) && !overwrite.address) overwrite = {address, std::string(address, count)};
    history.write = clock.now;
    history.is_in_flight = false;
  }
}

void Allocation::note_copy_in_flight(const char* address, size_t count, bool is_in_flight) {
  for (History& history : histories(address, count)) {
    history.write = clock.now;
    history.is_in_flight = is_in_flight;
  }
}

inline Allocation::Histories Allocation::histories(const char* address, size_t count) {
  size_t offset = address - start;
  while ((offset | count) & ((size_t{1} << grain_) - 1)) {
    std::vector<History> halves(2 * histories_.size());
    for (size_t i = 0; i < halves.size(); ++i) halves[i] = histories_[i / 2];
    histories_.swap(halves);
    --grain_;
  }
  History* first = &histories_[offset >> grain_];
  return {first, first + (count >> grain_)};
}

inline bool Allocation::is_written(const History& history) const {
  if (space == Space::kShared) return history.write.epoch >= clock.block_began;
  return history.write.epoch || space == Space::kManaged;  // the host's stores to managed memory are not seen
}

// Could a GPU make that access at the same time as the running thread's?
inline bool Allocation::may_overlap(Stamp earlier) const {
  if (earlier.epoch < clock.block_began) return space != Space::kShared && earlier.epoch >= clock.launch_began;
  if (earlier.epoch < clock.now.epoch || earlier.thread == clock.now.thread) return false;
  bool is_same_warp = earlier.thread / kWarpSize == clock.now.thread / kWarpSize;
  return !is_same_warp || earlier.warp_epoch == clock.now.warp_epoch;
}

void Allocation::refuse(const char* fault, const char* address) const {
  char reason[160];
  snprintf(reason, sizeof reason, "%s at byte %td of %zu in %s memory", fault, address - start, size,
           space == Space::kShared ? "shared" : "global");
  fail(reason);
}

void settle_overwrite() {
  const char* address = overwrite.address;
  if (!address) return;
  overwrite.address = nullptr;
  if (memcmp(address, overwrite.before.data(), overwrite.before.size()))
    Allocation::near(address)->refuse("race: write after write", address);
}

void check_access(const void* address, size_t count, bool is_write) {
  if (slot_of(address) >= kSlotCount) return;
  settle_overwrite();
  Allocation* allocation = Allocation::near(address);
  if (!allocation) fail("out-of-bounds access, far from any allocation");
  const char* bytes = static_cast<const char*>(address);
  is_write ? allocation->check_write(bytes, count) : allocation->check_read(bytes, count);
}

}  // namespace emulator

// Kernels are compiled with g++'s sanitizers and linked without their libraries, so that their probes call these.
extern "C" {
#define PROBES(size)                                                                          \
  void __tsan_read##size(void* address) { emulator::check_access(address, size, false); }     \
  void __tsan_write##size(void* address) { emulator::check_access(address, size, true); }
PROBES(1) PROBES(2) PROBES(4) PROBES(8) PROBES(16)
void __tsan_read_range(void* address, size_t size) { emulator::check_access(address, size, false); }
void __tsan_write_range(void* address, size_t size) { emulator::check_access(address, size, true); }
void __tsan_init() {}
void __ubsan_handle_out_of_bounds(void*, void*) { emulator::fail("out-of-bounds index of a local array"); }
void __ubsan_handle_type_mismatch_v1(void*, void*) { emulator::fail("misaligned access"); }
void __ubsan_handle_divrem_overflow(void*, void*, void*) { emulator::fail("integer division by zero"); }
}
