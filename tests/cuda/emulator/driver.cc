// Stands in for libcuda.so.1. It is compiled against NVIDIA's cuda.h, and refuses what the real one is documented to.
// A module's image is the path of a library that building.py has built.
// There is one stream, and its work is done at once.
#include <cuda.h>
#include <dlfcn.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "memory.h"
#include "threads.h"

using emulator::Allocation;

struct CUctx_st {};
struct CUevent_st {
  std::chrono::steady_clock::time_point recorded;
};
struct CUfunc_st {
  std::string name;
  const emulator::Entry* entry;
  unsigned most_shared_size = 48 << 10;
};
struct CUmod_st {
  void* library;
  std::vector<std::unique_ptr<CUfunc_st>> functions;
};
struct CUgraphNode_st {
  size_t position;
  CUevent event;  // if it records one, and launches nothing
  CUfunction function;
  emulator::Launch launch;
};
struct CUgraph_st {
  std::vector<std::unique_ptr<CUgraphNode_st>> nodes;
};
struct CUgraphExec_st {
  std::vector<CUgraphNode_st> nodes;
};

namespace {

// An H100's.
constexpr int kMajor = 9, kMinor = 0, kMostSharedSize = 227 << 10;

CUctx_st primary_context;
thread_local int contexts_pushed;
thread_local std::string last_reason;
std::mutex mutex;
std::map<std::string, long> tallies;

CUresult refuse(CUresult status, std::string reason) {
  last_reason = std::move(reason);
  return status;
}

// Opens each function that needs a current context.
#define IN_CONTEXT                                                                           \
  std::lock_guard lock(mutex);                                                               \
  if (!contexts_pushed) return refuse(CUDA_ERROR_INVALID_CONTEXT, "no context is current"); \
  ++tallies[__func__]

#define IN_STREAM(stream) \
  IN_CONTEXT;             \
  if (stream != CU_STREAM_LEGACY) return refuse(CUDA_ERROR_INVALID_HANDLE, "only the default stream is emulated")

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

bool is_allocated(CUdeviceptr address, size_t size) {
  Allocation* allocation = Allocation::near(pointer(address));
  return allocation && allocation->contains(pointer(address), size);
}

CUresult allocate(CUdeviceptr* address, size_t size, emulator::Space space) try {
  if (!size) return refuse(CUDA_ERROR_INVALID_VALUE, "an allocation of no bytes");
  *address = reinterpret_cast<CUdeviceptr>((new Allocation(size, space))->start);
  tallies["bytes allocated"] += size;
  return CUDA_SUCCESS;
} catch (const std::bad_alloc&) {
  return refuse(CUDA_ERROR_OUT_OF_MEMORY, "out of memory");
}

CUresult copy_to_device(CUdeviceptr destination, const void* source, size_t size) {
  if (!is_allocated(destination, size)) return refuse(CUDA_ERROR_INVALID_VALUE, "a copy to unallocated memory");
  memcpy(pointer(destination), source, size);
  Allocation::near(pointer(destination))->note_host_write(pointer(destination), size);
  return CUDA_SUCCESS;
}

// The arguments' values are copied now, as the real driver copies them.
CUresult set_launch(CUgraphNode_st& node, const CUDA_KERNEL_NODE_PARAMS& given) {
  if (!given.func || !given.kernelParams || given.extra) return refuse(CUDA_ERROR_INVALID_VALUE, "no kernel to launch");
  if (given.gridDimY != 1 || given.gridDimZ != 1 || given.blockDimY != 1 || given.blockDimZ != 1)
    return refuse(CUDA_ERROR_NOT_SUPPORTED, "only one-dimensional launches are emulated");
  if (!given.gridDimX || given.gridDimX > INT32_MAX || !given.blockDimX || given.blockDimX > emulator::kMostThreads ||
      given.sharedMemBytes > given.func->most_shared_size)
    return refuse(CUDA_ERROR_INVALID_VALUE, given.func->name + " is launched beyond the device's limits");
  node.function = given.func;
  node.launch = {given.func->entry, given.gridDimX, given.blockDimX, given.sharedMemBytes, {}};
  for (int i = 0; i < given.func->entry->argument_count; ++i)
    node.launch.arguments.push_back(*static_cast<void**>(given.kernelParams[i]));
  return CUDA_SUCCESS;
}

// Nodes that are not chained could run in any order on a GPU.
CUresult append(CUgraphNode* handle, CUgraph graph, const CUgraphNode* after, size_t count, CUgraphNode_st node) {
  bool is_chained = graph->nodes.empty() ? count == 0 : count == 1 && *after == graph->nodes.back().get();
  if (!is_chained) return refuse(CUDA_ERROR_NOT_SUPPORTED, "only graphs that are one chain are emulated");
  node.position = graph->nodes.size();
  *handle = graph->nodes.emplace_back(new CUgraphNode_st(node)).get();
  return CUDA_SUCCESS;
}

CUresult run(const CUgraphNode_st& node) {
  if (node.event) {
    node.event->recorded = std::chrono::steady_clock::now();
    return CUDA_SUCCESS;
  }
  for (void* argument : node.launch.arguments)
    if (argument && !Allocation::near(argument))
      return refuse(CUDA_ERROR_ILLEGAL_ADDRESS, node.function->name + ": an argument is not in device memory");
  std::string fault = emulator::run_grid(node.launch);
  return fault.empty() ? CUDA_SUCCESS : refuse(CUDA_ERROR_LAUNCH_FAILED, node.function->name + ": " + fault);
}

}  // namespace

// ---- The device and its context ----

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** reason) {
  *reason = last_reason.c_str();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int number) {
  *device = number;
  return number ? refuse(CUDA_ERROR_INVALID_DEVICE, "there is one device") : CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  snprintf(name, size, "Foldwise's emulator");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = kMajor; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = kMinor; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = kMostSharedSize; break;
    default: return refuse(CUDA_ERROR_NOT_SUPPORTED, "that attribute is not emulated");
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  *context = &primary_context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (context != &primary_context) return refuse(CUDA_ERROR_INVALID_CONTEXT, "no such context");
  ++contexts_pushed;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  IN_CONTEXT;
  --contexts_pushed;
  *context = &primary_context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  IN_CONTEXT;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  IN_STREAM(stream);
  return CUDA_SUCCESS;
}

// ---- Memory ----

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  IN_CONTEXT;
  return allocate(address, size, emulator::Space::kGlobal);
}

CUresult cuMemAllocManaged(CUdeviceptr* address, size_t size, unsigned flags) {
  IN_CONTEXT;
  if (flags != CU_MEM_ATTACH_GLOBAL) return refuse(CUDA_ERROR_INVALID_VALUE, "kernels could not use that memory");
  return allocate(address, size, emulator::Space::kManaged);
}

CUresult cuMemFree(CUdeviceptr address) {
  IN_CONTEXT;
  Allocation* allocation = Allocation::near(pointer(address));
  if (!allocation || allocation->start != pointer(address)) return refuse(CUDA_ERROR_INVALID_VALUE, "not allocated");
  tallies["bytes allocated"] -= allocation->size;
  delete allocation;
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr destination, const void* source, size_t size) {
  IN_CONTEXT;
  tallies["bytes uploaded"] += size;
  return copy_to_device(destination, source, size);
}

CUresult cuMemcpyDtoD(CUdeviceptr destination, CUdeviceptr source, size_t size) {
  IN_CONTEXT;
  if (!is_allocated(source, size)) return refuse(CUDA_ERROR_INVALID_VALUE, "a copy from unallocated memory");
  return copy_to_device(destination, pointer(source), size);
}

CUresult cuMemcpyDtoH(void* destination, CUdeviceptr source, size_t size) {
  IN_CONTEXT;
  if (!is_allocated(source, size)) return refuse(CUDA_ERROR_INVALID_VALUE, "a copy from unallocated memory");
  tallies["bytes downloaded"] += size;
  memcpy(destination, pointer(source), size);
  return CUDA_SUCCESS;
}

// ---- Modules ----

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  IN_CONTEXT;
  void* library = dlopen(static_cast<const char*>(image), RTLD_NOW);
  if (!library) return refuse(CUDA_ERROR_INVALID_IMAGE, dlerror());
  *module = new CUmod_st{library, {}};
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  IN_CONTEXT;
  dlclose(module->library);
  delete module;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  IN_CONTEXT;
  void* entry = dlsym(module->library, (std::string("entry_of_") + name).c_str());
  if (!entry) return refuse(CUDA_ERROR_NOT_FOUND, std::string("no kernel is named ") + name);
  *function = module->functions.emplace_back(new CUfunc_st{name, static_cast<emulator::Entry*>(entry)}).get();
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  IN_CONTEXT;
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > kMostSharedSize)
    return refuse(CUDA_ERROR_INVALID_VALUE, "that attribute cannot have that value");
  function->most_shared_size = value;
  return CUDA_SUCCESS;
}

// ---- Events ----

CUresult cuEventCreate(CUevent* event, unsigned) {
  IN_CONTEXT;
  *event = new CUevent_st;
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  IN_CONTEXT;
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  IN_STREAM(stream);
  event->recorded = std::chrono::steady_clock::now();
  return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  IN_CONTEXT;
  if (start->recorded == CUevent_st().recorded || end->recorded == CUevent_st().recorded)
    return refuse(CUDA_ERROR_INVALID_HANDLE, "an event was never recorded");
  *milliseconds = std::chrono::duration<float, std::milli>(end->recorded - start->recorded).count();
  return CUDA_SUCCESS;
}

// ---- Graphs ----

CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  IN_CONTEXT;
  *graph = new CUgraph_st;
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  IN_CONTEXT;
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode* handle, CUgraph graph, const CUgraphNode* after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* parameters) {
  IN_CONTEXT;
  CUgraphNode_st node = {};
  if (CUresult status = set_launch(node, *parameters)) return status;
  return append(handle, graph, after, count, node);
}

CUresult cuGraphAddEventRecordNode(CUgraphNode* handle, CUgraph graph, const CUgraphNode* after, size_t count,
                                   CUevent event) {
  IN_CONTEXT;
  return append(handle, graph, after, count, {0, event, nullptr, {}});
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph, unsigned long long) {
  IN_CONTEXT;
  *instance = new CUgraphExec_st;
  for (auto& node : graph->nodes) (*instance)->nodes.push_back(*node);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec instance) {
  IN_CONTEXT;
  delete instance;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec instance, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* parameters) {
  IN_CONTEXT;
  return set_launch(instance->nodes.at(node->position), *parameters);
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
  IN_STREAM(stream);
  for (const CUgraphNode_st& node : instance->nodes)
    if (CUresult status = run(node)) return status;
  return CUDA_SUCCESS;
}

// ---- How clients find all of the above ----

// cuda.h renames a function to its newest version, such as cuMemAlloc_v2, while clients ask for the plain name.
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t, CUdriverProcAddressQueryResult* found) {
  Dl_info self;
  dladdr(&primary_context, &self);
  static void* const library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(library, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(library, name);
  if (found) *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

// NVRTC and the CUDA runtime library look for a driver, and call this without checking that it is there. Refused, they
// carry on as on a machine with no GPU.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  *table = nullptr;
  return refuse(CUDA_ERROR_NOT_SUPPORTED, "NVIDIA's private interfaces are not emulated");
}

// How often a function has been called, or a count of bytes.
extern "C" long emulator_tally(const char* name) {
  std::lock_guard lock(mutex);
  return tallies[name];
}
