// What emulated kernels (device.h) ask of the machine that runs them (threads.cc).
#pragma once
#include <cstddef>
#include <cstdint>

struct uint3 {
  unsigned x, y, z;
};

namespace emulator {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = ~0u;

// Calls a kernel with its arguments, which are all pointers.
struct Entry {
  void (*call)(void* const* arguments);
  int argument_count;
};

enum class WarpOperation { kActiveMask, kBarrier, kShuffle, kMultiply };

// What a lane brings to an operation of its warp.
union Offer {
  uint64_t bits;
  float elements[32];
};

struct Meeting {
  unsigned lanes;  // a bit for each lane that came
  Offer offers[kWarpSize];
};

// Abandons the launch, which then fails with this reason.
[[noreturn]] void fail(const char* reason);

unsigned thread_number();
unsigned block_number();
unsigned thread_count();
unsigned block_count();
inline int lane() { return thread_number() % kWarpSize; }

void block_barrier(int line);
void warp_barrier(unsigned mask);
// Waits for the lanes in `mask` that have not exited. It orders no access to memory.
const Meeting& meet(WarpOperation operation, unsigned mask, const Offer& offer);

void* static_shared(int declaration, size_t size);
void* dynamic_shared();

// cp.async, whose destination is the low half of an address. It copies `source_size` bytes, and fills with zeros.
void copy_async(unsigned destination, const void* source, size_t size, size_t source_size);
void commit_copies();
void wait_for_copies(size_t groups_left);

}  // namespace emulator
