#include "threads.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <memory>

#include "memory.h"

namespace emulator {
namespace {

constexpr size_t kStackSize = 512 << 10;
constexpr int kDynamicShared = -1;

enum class State { kNew, kReady, kAtWarpOperation, kAtBarrier, kExited };

struct Copy {
  char* destination;
  size_t size;
};

struct Thread {
  std::unique_ptr<char[]> stack;
  jmp_buf start, resume;
  State state;
  int barrier_line;
  WarpOperation operation;
  unsigned mask;
  Offer offer;
  uint16_t warp_epoch;
  std::vector<Copy> uncommitted;
  std::deque<std::vector<Copy>> committed;
};

const Launch* launch;
unsigned block;
Thread threads[kMostThreads];
Meeting meetings[kMostThreads / kWarpSize];
jmp_buf scheduler;
std::string fault;
std::map<std::pair<int, size_t>, std::unique_ptr<Allocation>> shared_by_declaration;
std::vector<Allocation*> shared_in_use;

Thread& running() { return threads[clock.now.thread]; }

// Fibers switch by _longjmp, since swapcontext makes a system call each time.
void suspend(State state) {
  settle_overwrite();
  running().state = state;
  if (!_setjmp(running().resume)) _longjmp(scheduler, 1);
}

void thread_main() {
  if (!_setjmp(running().start)) _longjmp(scheduler, 1);
  launch->entry->call(launch->arguments.data());
  suspend(State::kExited);
}

void give_stack(Thread& thread) {
  thread.stack.reset(new char[kStackSize]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.stack.get(), 0, kStackSize};
  makecontext(&context, thread_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

void run_thread(unsigned number) {
  clock.now.thread = number;
  clock.now.warp_epoch = running().warp_epoch;
  if (!running().stack) give_stack(running());
  if (!_setjmp(scheduler)) _longjmp(running().state == State::kNew ? running().start : running().resume, 1);
}

// Lets go the lanes of one warp whose partners have all arrived.
bool release_lanes(unsigned first) {
  Thread* lanes = &threads[first];
  unsigned count = std::min<unsigned>(kWarpSize, launch->threads - first), alive = 0, waiting[4] = {};
  for (unsigned lane = 0; lane < count; ++lane) {
    if (lanes[lane].state != State::kExited) alive |= 1u << lane;
    if (lanes[lane].state == State::kAtWarpOperation) waiting[int(lanes[lane].operation)] |= 1u << lane;
  }
  Meeting& meeting = meetings[first / kWarpSize];
  for (unsigned present : waiting) {
    meeting.lanes = 0;
    for (unsigned lane = 0; lane < count; ++lane) {
      if (!(present >> lane & 1) || lanes[lane].mask & alive & ~present) continue;
      meeting.lanes |= 1u << lane;
      meeting.offers[lane] = lanes[lane].offer;
      lanes[lane].state = State::kReady;
    }
    if (meeting.lanes) return true;
  }
  return false;
}

// Once no warp can go on alone. As on a GPU, threads that have exited are not waited for.
bool release_barrier() {
  int line = 0;
  for (unsigned number = 0; number < launch->threads; ++number) {
    Thread& thread = threads[number];
    if (thread.state == State::kAtWarpOperation) fault = "deadlock: a warp waits for a lane that is elsewhere";
    if (thread.state != State::kAtBarrier) continue;
    if (line && line != thread.barrier_line) fault = "deadlock: threads wait at different __syncthreads";
    line = thread.barrier_line;
    thread.state = State::kReady;
  }
  ++clock.now.epoch;
  return line && fault.empty();
}

void run_warp(unsigned first) {
  do {
    for (unsigned number = first; number < std::min(first + kWarpSize, launch->threads); ++number) {
      if (threads[number].state == State::kNew || threads[number].state == State::kReady) run_thread(number);
      if (!fault.empty()) return;
    }
  } while (release_lanes(first));
}

void run_block() {
  clock.block_began = ++clock.now.epoch;
  for (unsigned number = 0; number < launch->threads; ++number) {
    Thread& thread = threads[number];
    thread.state = State::kNew;
    thread.warp_epoch = 0;
    thread.uncommitted.clear();
    thread.committed.clear();
  }
  do {
    for (unsigned first = 0; first < launch->threads && fault.empty(); first += kWarpSize) run_warp(first);
  } while (fault.empty() && release_barrier());
}

char* shared_address(unsigned low_half) {
  for (Allocation* allocation : shared_in_use) {
    unsigned offset = low_half - unsigned(uintptr_t(allocation->start));
    if (offset < allocation->size) return allocation->start + offset;
  }
  fail("out-of-bounds write by cp.async in shared memory");
}

}  // namespace

std::string run_grid(const Launch& next) {
  launch = &next;
  fault.clear();
  shared_in_use.clear();
  clock.launch_began = ++clock.now.epoch;
  for (block = 0; block < launch->blocks && fault.empty(); ++block) run_block();
  return fault;
}

void fail(const char* reason) {
  fault = reason;
  fault += " (block " + std::to_string(block) + ", thread " + std::to_string(thread_number()) + ")";
  _longjmp(scheduler, 1);
}

unsigned thread_number() { return clock.now.thread; }
unsigned block_number() { return block; }
unsigned thread_count() { return launch->threads; }
unsigned block_count() { return launch->blocks; }

void block_barrier(int line) {
  running().barrier_line = line;
  suspend(State::kAtBarrier);
}

void warp_barrier(unsigned mask) {
  meet(WarpOperation::kBarrier, mask, {});
  clock.now.warp_epoch = ++running().warp_epoch;
}

const Meeting& meet(WarpOperation operation, unsigned mask, const Offer& offer) {
  if (operation != WarpOperation::kActiveMask && !(mask >> lane() & 1)) fail("a lane is missing from its own mask");
  running().operation = operation;
  running().mask = mask;
  running().offer = offer;
  suspend(State::kAtWarpOperation);
  return meetings[thread_number() / kWarpSize];
}

void* static_shared(int declaration, size_t size) {
  auto& allocation = shared_by_declaration[{declaration, size}];
  if (!allocation) allocation = std::make_unique<Allocation>(size, Space::kShared);
  if (!std::count(shared_in_use.begin(), shared_in_use.end(), allocation.get())) shared_in_use.push_back(&*allocation);
  return allocation->start;
}

void* dynamic_shared() { return static_shared(kDynamicShared, launch->shared_size); }

// The bytes move at once, but nobody may touch them until their thread has waited for them.
void copy_async(unsigned low_half, const void* source, size_t size, size_t source_size) {
  char* destination = shared_address(low_half);
  if (uintptr_t(destination) % size || (source_size && uintptr_t(source) % size)) fail("misaligned cp.async");
  if (source_size) check_access(source, source_size, false);
  check_access(destination, size, true);
  memset(destination, 0, size);
  memcpy(destination, source, source_size);
  Allocation::near(destination)->note_copy_in_flight(destination, size, true);
  running().uncommitted.push_back({destination, size});
}

void commit_copies() { running().committed.emplace_back().swap(running().uncommitted); }

void wait_for_copies(size_t groups_left) {
  for (auto& groups = running().committed; groups.size() > groups_left; groups.pop_front())
    for (auto [destination, size] : groups.front())
      Allocation::near(destination)->note_copy_in_flight(destination, size, false);
}

}  // namespace emulator
