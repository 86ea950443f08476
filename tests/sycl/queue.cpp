// An in-order queue on the CPU, in place of the one that torch keeps for a GPU.
#include <sycl/sycl.hpp>

extern "C" sycl::queue* queue_address() {
  static auto* queue = new sycl::queue(sycl::cpu_selector_v, sycl::property::queue::in_order());
  return queue;
}

extern "C" void wait_for_queue() { queue_address()->wait_and_throw(); }
