#include "cuda/memory.hpp"

#include <algorithm>

namespace spcli::cuda {

Block::Block(Device& device, size_t bytes, cudaStream_t first_stream)
    : home_(device.shared_from_this()) {
  if (device.host()) {
    loan_ = device.host()->allocate(bytes);
  } else {
    SPCLI_CUDA(cudaMallocFromPoolAsync(&loan_.data, bytes, device.pool(), first_stream));
  }
}

Block::~Block() {
  if (!home_ || (loan_.owner && guests_.empty())) return;
  // Python may drop a buffer on any thread, where another GPU may be current.
  const CurrentGpu current(home_->index());
  for (const auto& guest : guests_) wait_for_stream(home_->stream(), guest->stream());
  if (!loan_.owner) cudaFreeAsync(loan_.data, home_->stream());
}

void Block::share_with(Device& guest) {
  if (!home_ || home_.get() == &guest) return;
  if (home_->index() != guest.index()) {
    throw DeviceError("an operand is on cuda:" + std::to_string(home_->index()));
  }
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<Device> held = guest.shared_from_this();
  if (std::find(guests_.begin(), guests_.end(), held) != guests_.end()) return;
  SPCLI_CUDA(wait_for_stream(guest.stream(), home_->stream()));
  guests_.push_back(held);
}

void copy_to_host(Device& device, void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  SPCLI_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, device.stream()));
  device.synchronize();
}

}  // namespace spcli::cuda
