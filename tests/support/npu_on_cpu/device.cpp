// The compiled part of the stand-in for an NPU. It is installed as libascendcl.so, and has:
//
//   1. Memory     The device's memory and pinned memory. Both are ordinary host memory.
//   2. Writes     A log of what the engine's stream has written, for torch_npu/streams.py.
//   3. Operators  Every torch operator on the device "npu" runs the CPU's kernel, at once.
//   4. Device     What torch needs of a device: indices, streams, events and generators.
//   5. CANN       The calls that allocate, pin and copy memory.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/index.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

namespace {
using namespace c10;
using at::Tensor;

constexpr auto NPU = DeviceType::PrivateUse1;
thread_local DeviceIndex current_index = 0;

Device with_index(Device device) {
  return {NPU, device.has_index() ? device.index() : current_index};
}

// ---- 1. Memory ----------------------------------------------------------------------------------

// A set of allocations, which can say whether a range of addresses lies within one of them.
struct Allocations {
  std::mutex lock;
  std::map<const char*, size_t> sizes;
  size_t total_bytes = 0;

  void add(const void* start, size_t size) {
    std::lock_guard guard(lock);
    if (size && sizes.emplace((const char*)start, size).second) total_bytes += size;
  }
  bool remove(const void* start) {
    std::lock_guard guard(lock);
    auto removed = sizes.extract((const char*)start);
    if (removed) total_bytes -= removed.mapped();
    return bool(removed);
  }
  bool contains(const void* start, size_t size) {
    std::lock_guard guard(lock);
    auto after = sizes.upper_bound((const char*)start);
    if (after == sizes.begin()) return false;
    auto [first_byte, num_bytes] = *std::prev(after);
    return (const char*)start + size <= first_byte + num_bytes;
  }
};
// These are never destroyed, since tensors are still freed while the process exits.
Allocations &on_device = *new Allocations, &pinned = *new Allocations;

void forget_writes(const void* start, size_t size);

// Returns the bytes of `owner` as memory of `device`. They are listed in `list` until released.
DataPtr borrow(Storage owner, Device device, Allocations* list = nullptr) {
  struct Loan {
    Storage owner;
    Allocations* list;
  };
  void* data = owner.mutable_data();
  if (list) list->add(data, owner.nbytes());
  auto release = [](void* context) {
    std::unique_ptr<Loan> loan((Loan*)context);
    if (loan->list && loan->list->remove(loan->owner.data()))
      forget_writes(loan->owner.data(), loan->owner.nbytes());
  };
  return {data, new Loan{std::move(owner), list}, release, device};
}

struct ListingAllocator : Allocator {
  bool is_device;
  explicit ListingAllocator(bool is_device) : is_device(is_device) {}
  DataPtr allocate(size_t size) override {
    Storage bytes({}, size, GetCPUAllocator());
    if (is_device) return borrow(bytes, {NPU, current_index}, &on_device);
    return borrow(bytes, kCPU, &pinned);
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};
ListingAllocator device_allocator(true), pinned_allocator(false);

// ---- 2. Writes ----------------------------------------------------------------------------------

// The engine's writes are numbered from 1. This holds the latest one's number for each byte.
class WriteLog {
 public:
  std::atomic<uint64_t> num_writes = 0;

  void add(uintptr_t start, uintptr_t end) {
    std::lock_guard guard(lock);
    erase(start, end);
    if (start < end) ranges[start] = {end, ++num_writes};
  }
  void forget(uintptr_t start, uintptr_t end) {
    std::lock_guard guard(lock);
    erase(start, end);
  }
  uint64_t latest(uintptr_t start, uintptr_t end) {
    std::lock_guard guard(lock);
    auto range = ranges.upper_bound(start);
    if (range != ranges.begin()) --range;
    uint64_t number = 0;
    for (; range != ranges.end() && range->first < end; ++range)
      if (range->second.end > start) number = std::max(number, range->second.number);
    return number;
  }

 private:
  struct Range {
    uintptr_t end;
    uint64_t number;
  };
  std::mutex lock;
  std::map<uintptr_t, Range> ranges;  // by their starts; they do not overlap

  void split_at(uintptr_t address) {
    auto after = ranges.lower_bound(address);
    if (after == ranges.begin()) return;
    Range& before = std::prev(after)->second;
    if (before.end <= address) return;
    ranges[address] = before;
    before.end = address;
  }
  void erase(uintptr_t start, uintptr_t end) {
    split_at(start);
    split_at(end);
    ranges.erase(ranges.lower_bound(start), ranges.lower_bound(end));
  }
};
WriteLog& write_log = *new WriteLog;

// The number of the engine's latest write that this thread has waited for.
thread_local uint64_t num_writes_awaited = 0;
thread_local bool is_on_side_stream = false;

void await_writes(uint64_t count) { num_writes_awaited = std::max(num_writes_awaited, count); }

void forget_writes(const void* start, size_t size) {
  write_log.forget((uintptr_t)start, (uintptr_t)start + size);
}

using Indices = List<std::optional<Tensor>>;

// Logs a write of `target[indices]`, as the runs of contiguous bytes that it consists of.
void log_write(const Tensor& target, const Indices& indices = Indices()) {
  if (!target.numel()) return;
  int64_t num_indexed_dims = 0, run_length = 1;
  for (std::optional<Tensor> index : indices) {
    bool is_mask = index && index->defined() && index->scalar_type() == kBool;
    num_indexed_dims += is_mask ? index->dim() : 1;
  }
  auto shape = target.sizes().vec();
  for (; std::ssize(shape) > num_indexed_dims; shape.pop_back()) {
    if (shape.back() > 1 && target.stride(shape.size() - 1) != run_length) break;
    run_length *= shape.back();
  }
  uintptr_t first = (uintptr_t)target.data_ptr(), run_bytes = run_length * target.itemsize();
  if (shape.empty()) return write_log.add(first, first + run_bytes);
  if (run_bytes < 16) return;  // no cache is written in such crumbs, and they are slow to log

  // Each dimension's share of the runs' offsets is indexed just as the target was.
  Tensor offsets;
  for (size_t dim = 0; dim < shape.size(); dim++) {
    std::vector<int64_t> strides(shape.size(), 0);
    strides[dim] = 1;
    Tensor share = at::arange(shape[dim], kLong).mul(target.stride(dim)).as_strided(shape, strides);
    if (!indices.empty()) share = at::index(share, indices);
    offsets = offsets.defined() ? offsets.add(share) : share;
  }
  offsets = offsets.contiguous();
  for (int64_t offset : ArrayRef(offsets.data_ptr<int64_t>(), offsets.numel())) {
    uintptr_t start = first + offset * target.itemsize();
    write_log.add(start, start + run_bytes);
  }
}

// Only the operators that fill a KV cache are logged. What any other writes is never late.
void log_operator(const std::string& name, ArrayRef<IValue> arguments) {
  if (name == "aten::_index_put_impl_")
    log_write(arguments[0].toTensor(), arguments[1].toOptionalTensorList());
  else if (name == "aten::copy_" || name == "aten::fill_" || name == "aten::zero_")
    log_write(arguments[0].toTensor());
}

// ---- 3. Operators -------------------------------------------------------------------------------

void copy_geometry(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

// Returns a tensor with the dtype, shape and strides of `model`, over `storage`.
Tensor tensor_over(Storage storage, DispatchKey key, const Tensor& model) {
  InferenceMode mode(model.is_inference());  // a view must be of the same kind as its base
  auto tensor =
      at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), model.dtype());
  copy_geometry(tensor, model);
  return tensor;
}

// Relabels one call's arguments as the CPU's, and its results as the device's. Nothing is copied.
struct Relabeling {
  Device device{NPU, current_index};
  std::vector<std::pair<Storage, Storage>> storages;  // the device's, and the CPU's
  std::vector<std::pair<Tensor, Tensor>> tensors;     // as given, and as passed to the kernel

  Storage to_cpu(const Storage& given) {
    for (auto& [npu, cpu] : storages)
      if (npu.is_alias_of(given)) return cpu;
    device = given.device();
    Storage cpu({}, given.nbytes(), borrow(given, kCPU), GetCPUAllocator(), true);
    return storages.emplace_back(given, cpu).second;
  }

  Storage to_npu(const Storage& result) {
    for (auto& [npu, cpu] : storages) {
      if (!cpu.is_alias_of(result)) continue;
      if (npu.data() != cpu.data()) {  // the kernel has resized it
        npu.set_data_ptr_noswap(borrow(cpu, device, &on_device));
        npu.set_nbytes(cpu.nbytes());
      }
      return npu;
    }
    Storage npu({}, result.nbytes(), borrow(result, device, &on_device), &device_allocator, true);
    return storages.emplace_back(npu, result).first;
  }

  IValue to_cpu(const IValue& value) {
    if (value.isList()) return map_list(value, [&](auto& item) { return to_cpu(item); });
    if (value.isStorage() && value.toStorage().device_type() == NPU)
      return to_cpu(value.toStorage());
    if (value.isDevice() && value.toDevice().type() == NPU) {
      device = with_index(value.toDevice());
      return Device(kCPU);
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    Tensor given = value.toTensor(), passed = given;
    if (given.is_privateuseone())
      passed = tensor_over(to_cpu(given.storage()), DispatchKey::CPU, given);
    return tensors.emplace_back(given, passed).second;
  }

  IValue to_npu(const IValue& value) {
    if (value.isList()) return map_list(value, [&](auto& item) { return to_npu(item); });
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& result = value.toTensor();
    for (auto& [given, passed] : tensors)
      if (passed.is_same(result)) return given;
    return tensor_over(to_npu(result.storage()), DispatchKey::PrivateUse1, result);
  }

  // resize_, set_ and out= change an argument's storage or shape, which its caller must see.
  void update_arguments() {
    for (auto& [given, passed] : tensors) {
      if (given.is_same(passed)) continue;
      Storage storage = to_npu(passed.storage());
      bool has_moved = !storage.is_alias_of(given.storage());
      if (has_moved) given.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      if (given.sizes() != passed.sizes() || given.strides() != passed.strides() ||
          given.storage_offset() != passed.storage_offset())
        copy_geometry(given, passed);
    }
  }

  static IValue map_list(const IValue& list, const std::function<IValue(const IValue&)>& change) {
    auto changed = list.toList().copy();
    for (size_t i = 0; i < changed.size(); i++) changed.set(i, change(changed.get(i)));
    return changed;
  }
};

std::atomic<size_t> num_side_operators;

// Views and allocations take no work of a device.
bool is_launched(const FunctionSchema& schema) {
  bool is_view = schema.hasAnyAliasInfo() && !schema.is_mutable();
  return !is_view && !schema.name().starts_with("aten::empty");
}

void run_on_cpu(const OperatorHandle& op, Stack* stack) {
  Relabeling call;
  size_t first = stack->size() - op.schema().arguments().size();
  bool may_write_device = first < stack->size() && (*stack)[first].isTensor() &&
                          (*stack)[first].toTensor().defined() &&
                          (*stack)[first].toTensor().is_privateuseone();
  for (size_t i = first; i < stack->size(); i++) (*stack)[i] = call.to_cpu((*stack)[i]);
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  if (is_on_side_stream)
    num_side_operators += is_launched(op.schema());
  else if (may_write_device)
    log_operator(op.schema().name(), ArrayRef(*stack).slice(first));
  op.callBoxed(stack);
  call.update_arguments();
  for (size_t i = first; i < stack->size(); i++) (*stack)[i] = call.to_npu((*stack)[i]);
}

auto cpu_kernel() { return torch::CppFunction::makeFromBoxedFunction<run_on_cpu>(); }
TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(cpu_kernel()); }

// Collectives go to Gloo.
TORCH_LIBRARY_IMPL(c10d, PrivateUse1, library) {
  struct : WarningHandler {
    void process(const Warning&) override {}
  } quiet;
  WarningUtils::WarningHandlerGuard about_replaced_kernels(&quiet);
  for (auto name : {"allreduce_", "allgather_", "_allgather_base_", "_reduce_scatter_base_",
                    "broadcast_", "gather_", "alltoall_base_", "barrier", "send", "recv_"})
    library.impl(name, cpu_kernel());
}

// ---- 4. Device ----------------------------------------------------------------------------------

// To torch there is one stream, the engine's. An event holds the number of writes before it.
struct DeviceGuard : impl::NoOpDeviceGuardImpl<NPU> {
  DeviceIndex deviceCount() const noexcept override { return 8; }
  Device getDevice() const override { return {NPU, current_index}; }
  void uncheckedSetDevice(Device to) const noexcept override {
    current_index = with_index(to).index();
  }
  void setDevice(Device to) const override { uncheckedSetDevice(to); }
  Device exchangeDevice(Device to) const override {
    return {NPU, std::exchange(current_index, with_index(to).index())};
  }
  Stream getStream(Device on) const noexcept override {
    return Stream(Stream::DEFAULT, with_index(on));
  }
  Stream getNewStream(Device on, int) const override { return getStream(on); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void** event, const Stream&, DeviceIndex, EventFlag) const override {
    *event = (void*)write_log.num_writes.load();
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  void synchronizeEvent(void* event) const override { await_writes((uint64_t)event); }
  void synchronizeStream(const Stream&) const override { await_writes(write_log.num_writes); }
  void synchronizeDevice(DeviceIndex) const override { await_writes(write_log.num_writes); }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceGuard);

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return pinned.contains(data, 1); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  at::Generator getNewGenerator(DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  void resizePrivateUse1Bytes(const Storage& storage, size_t size) const override {
    DataPtr data = device_allocator.allocate(size);
    memcpy(data.get(), storage.data(), std::min(size, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  // These have a kernel for unknown devices, which comes before the fallback and will not do.
  for (auto name : {"copy_", "convolution", "_fused_sdp_choice"}) library.impl(name, cpu_kernel());
  library.impl("record_stream", [](Tensor&, Stream) {});
  SetAllocator(NPU, &device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

// ---- 5. CANN ------------------------------------------------------------------------------------

constexpr int ACL_ERROR_RT_PARAM_INVALID = 107000, ACL_ERROR_RT_MEMORY_ALLOCATION = 207001;
constexpr int HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2;
using QueueCopy = int (*)(void* stream, void* to, const void* from, size_t size, int kind);
QueueCopy queue_copy;
}  // namespace

extern "C" {
int aclrtMallocHost(void** start, size_t size) {
  if (posix_memalign(start, 64, size)) return ACL_ERROR_RT_MEMORY_ALLOCATION;
  pinned.add(*start, size);
  return 0;
}

int aclrtHostRegisterV2(void* start, uint64_t size, uint32_t) {
  if ((uintptr_t)start % 4096 || pinned.contains(start, 1)) return ACL_ERROR_RT_PARAM_INVALID;
  pinned.add(start, size);
  return 0;
}

int aclrtHostUnregister(void* start) {
  return pinned.remove(start) ? 0 : ACL_ERROR_RT_PARAM_INVALID;
}

// Refuses a copy whose ends are not where its kind says, or that leaves an allocation. It also
// refuses host memory that is not one pinned piece, which CANN would copy slowly and blocking.
int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t size, int kind, void* stream) {
  Allocations& targets = kind == DEVICE_TO_HOST ? pinned : on_device;
  Allocations& sources = kind == HOST_TO_DEVICE ? pinned : on_device;
  if (size > room || !targets.contains(to, size) || !sources.contains(from, size))
    return ACL_ERROR_RT_PARAM_INVALID;
  return queue_copy(stream, to, from, size, kind);
}

// No graph is ever captured here, so the mode has no effect.
int aclmdlRICaptureThreadExchangeMode(int* mode) {
  thread_local int current_mode = 0;
  std::swap(*mode, current_mode);
  return 0;
}

// The rest is no part of CANN. It is for the stand-in's Python half.
size_t allocated_bytes() { return on_device.total_bytes; }
size_t side_operator_count() { return num_side_operators; }
void set_copy_queue(QueueCopy function) { queue_copy = function; }
void set_on_side_stream(bool value) { is_on_side_stream = value; }
void add_write(uintptr_t start, uintptr_t end) { write_log.add(start, end); }
uint64_t latest_write(uintptr_t start, uintptr_t end) { return write_log.latest(start, end); }
uint64_t latest_awaited_write() { return num_writes_awaited; }
bool is_device_memory(const void* start, size_t size) { return on_device.contains(start, size); }
}
