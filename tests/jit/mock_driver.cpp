// A CUDA driver for two imaginary cards. It holds its caller to the real one's rules, and records each launch.
// Every handle has bits set above the 32nd, so that one passed as a C int is refused.
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

using u64 = uint64_t;

enum Status { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE = 101, INVALID_IMAGE = 200, INVALID_CONTEXT,
              INVALID_HANDLE = 400, NOT_FOUND = 500 };

struct Config { unsigned grid[3], block[3], shared_bytes; u64 stream; void* attributes; unsigned attribute_count; };
struct Map { u64 address, type, swizzle, shape[5], strides[4]; uint32_t box[5], unused[3]; };
struct Module { u64 context; std::string image; };
struct Function { u64 context; int shared_limit; };
struct Record { u64 context, function, stream, blocks, threads, shared_bytes, dependent; char parameters[512]; };
static_assert(sizeof(Map) == 128);

constexpr u64 CONTEXTS = 0xC0ull << 32, MODULES = 0xD0ull << 32, FUNCTIONS = 0xF0ull << 32;
static std::mutex guard;
static std::vector<Module> modules;
static std::vector<Function> functions;
static std::vector<Record> records;
static thread_local std::vector<u64> contexts;
static u64 current() { return contexts.empty() ? 0 : contexts.back(); }
static std::string starved;
#define NEEDS_MEMORY if (starved == __func__) return OUT_OF_MEMORY

extern "C" {

std::atomic<int> mock_loads, mock_unloads, mock_encodes, mock_replacements;
int mock_parameter_bytes, mock_launch_status, mock_launch_microseconds;
int mock_launches() { return records.size(); }
const Record* mock_record(int number) { return &records.at(number); }
u64 mock_context() { return current(); }
void mock_starve(const char* function) { starved = function; }

int cuGetErrorName(int status, const char** name) {
  *name = status == INVALID_VALUE ? "CUDA_ERROR_INVALID_VALUE" : status == NOT_FOUND ? "CUDA_ERROR_NOT_FOUND" : nullptr;
  if (status == OUT_OF_MEMORY) *name = "CUDA_ERROR_OUT_OF_MEMORY";
  return *name ? SUCCESS : INVALID_VALUE;
}
int cuInit(unsigned flags) { NEEDS_MEMORY; return flags ? INVALID_VALUE : SUCCESS; }
int cuDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }
int cuDeviceGet(int* device, int index) { return *device = 10 + index, index < 2 ? SUCCESS : INVALID_DEVICE; }
int cuDevicePrimaryCtxRetain(u64* context, int device) {
  NEEDS_MEMORY;
  return *context = CONTEXTS + device - 10, SUCCESS;
}
int cuCtxGetCurrent(u64* context) { return *context = current(), SUCCESS; }

int cuCtxPushCurrent_v2(u64 context) {
  if (context - CONTEXTS >= 2) return INVALID_CONTEXT;
  contexts.push_back(context);
  return SUCCESS;
}
int cuCtxPopCurrent_v2(u64* context) {
  if (!(*context = current())) return INVALID_CONTEXT;
  contexts.pop_back();
  return SUCCESS;
}

int cuModuleLoadData(u64* module, const char* image) {
  NEEDS_MEMORY;
  if (!current()) return INVALID_CONTEXT;
  if (memcmp(image, "\177ELF", 4)) return INVALID_IMAGE;
  std::lock_guard lock(guard);
  u64 section_table;  // the names lie before it
  memcpy(&section_table, image + 40, 8);
  *module = MODULES + modules.size();
  modules.push_back({current(), {image, section_table}});
  mock_loads++;
  return SUCCESS;
}
int cuModuleUnload(u64 module) {
  std::lock_guard lock(guard);
  if (module - MODULES >= modules.size() || modules[module - MODULES].context != current()) return INVALID_HANDLE;
  modules[module - MODULES] = {};
  mock_unloads++;
  return SUCCESS;
}
int cuModuleGetFunction(u64* function, u64 module, const char* name) {
  NEEDS_MEMORY;
  std::lock_guard lock(guard);
  if (module - MODULES >= modules.size()) return INVALID_HANDLE;
  const Module& owner = modules[module - MODULES];
  if (owner.image.find(std::string(".text.") + name + '\0') == std::string::npos) return NOT_FOUND;
  *function = FUNCTIONS + functions.size();
  functions.push_back({owner.context, 48 * 1024});
  return SUCCESS;
}
int cuFuncSetAttribute(u64 function, int attribute, int value) {
  NEEDS_MEMORY;
  std::lock_guard lock(guard);
  if (function - FUNCTIONS >= functions.size()) return INVALID_HANDLE;
  if (attribute != 8 || value > 227 * 1024) return INVALID_VALUE;
  functions[function - FUNCTIONS].shared_limit = value;
  return SUCCESS;
}

int cuTensorMapEncodeTiled(Map* map, int type, uint32_t rank, u64 address, const u64* shape, const u64* strides,
                           const uint32_t* box, const uint32_t* steps, int interleave, int swizzle, int promotion,
                           int fill) {
  if (!current()) return INVALID_CONTEXT;
  if (u64(map) % 64 || address % 16 || rank != 5 || interleave || unsigned(promotion) > 3 || fill) return INVALID_VALUE;
  *map = {address, u64(type), u64(swizzle)};
  for (int i = 0; i < 5; i++) {
    if (shape[i] - 1 >= 1ull << 32 || box[i] - 1 >= 256 || steps[i] != 1) return INVALID_VALUE;
    if (i < 4 && (strides[i] % 16 || strides[i] >> 40)) return INVALID_VALUE;
    map->shape[i] = shape[i], map->box[i] = box[i];
    if (i < 4) map->strides[i] = strides[i];
  }
  mock_encodes++;
  return SUCCESS;
}
int cuTensorMapReplaceAddress(Map* map, u64 address) {
  if (!current()) return INVALID_CONTEXT;
  if (u64(map) % 64 || !address || address % 16) return INVALID_VALUE;
  map->address = address;
  mock_replacements++;
  return SUCCESS;
}

int cuLaunchKernelEx(const Config* config, u64 function, void** arguments, void** extra) {
  if (!current()) return INVALID_CONTEXT;
  if (mock_launch_status) return mock_launch_status;
  // Time for another thread to overwrite the parameters, if nothing stops it.
  std::this_thread::sleep_for(std::chrono::microseconds(mock_launch_microseconds));
  std::lock_guard lock(guard);
  if (function - FUNCTIONS >= functions.size()) return INVALID_HANDLE;
  const Function& kernel = functions[function - FUNCTIONS];
  if (kernel.context != current()) return INVALID_HANDLE;
  if (!config->grid[0] || config->grid[1] * config->grid[2] * config->block[1] * config->block[2] != 1 ||
      int(config->shared_bytes) > kernel.shared_limit || config->attribute_count > 1 || extra)
    return INVALID_VALUE;
  const auto* attribute = static_cast<const int*>(config->attributes);  // its id, padding, and its value
  if (config->attribute_count && attribute[0] != 6) return INVALID_VALUE;
  records.push_back({current(), function, config->stream, config->grid[0], config->block[0], config->shared_bytes,
                     config->attribute_count && attribute[2]});
  memcpy(records.back().parameters, arguments[0], mock_parameter_bytes);
  return SUCCESS;
}

}  // extern "C"
