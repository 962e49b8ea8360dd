// Runs a grid. Blocks go one after another, and a block's threads are fibers that run until they must wait.
#pragma once
#include <string>
#include <vector>

#include "machine.h"

namespace emulator {

constexpr unsigned kMostThreads = 1024;

struct Launch {
  const Entry* entry;
  unsigned blocks, threads, shared_size;
  std::vector<void*> arguments;
};

// Gives the first fault, or nothing if there was none.
std::string run_grid(const Launch& launch);

}  // namespace emulator
