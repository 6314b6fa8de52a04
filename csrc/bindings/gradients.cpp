#include "cpu/gradients.hpp"

#include "bindings/bindings.hpp"

namespace spcli::bindings {
namespace {

using namespace cpu;
using Floats = Array<float>;

// For the many whose result has the shape of their first operand.
template <class... Rest>
auto like_first(Buffer<float> (*function)(Device&, const Matrix&, const Matrix&, Rest...)) {
  return [function](Device& device, const Floats& first, const Floats& gradient, Rest... rest) {
    const Matrix a = to_matrix(first), b = to_matrix(gradient);
    return to_array(without_gil([&] { return function(device, a, b, rest...); }),
                    {a.rows, a.channels});
  };
}

}  // namespace

void bind_gradients(py::module_& module) {
  module.def("weight_gradient",
             [](Device& device, const Floats& input, const Floats& gradient, const KernelMap& map) {
               const Matrix a = to_matrix(input), b = to_matrix(gradient);
               return to_array(without_gil([&] { return weight_gradient(device, a, b, map); }),
                               {b.channels, a.channels * map.taps});
             });
  module.def("channel_sums",
             [](Device& device, const Floats& left, const Floats& right, const Floats& middles) {
               const Matrix a = to_matrix(left), b = to_matrix(right), centres = to_matrix(middles);
               return to_array(without_gil([&] { return channel_sums(device, a, b, centres); }),
                               {2, a.channels});
             });
  module.def("norm_gradient",
             [](Device& device, const Floats& input, const Floats& gradient, const Floats& terms) {
               return like_first(norm_gradient)(device, input, gradient, to_matrix(terms));
             });
  module.def("activation_gradient", like_first(activation_gradient));
  module.def("softmax_gradient", like_first(softmax_gradient));
  module.def("pool_gradient", like_first(pool_gradient));
  module.def("group_gradient", like_first(group_gradient));
  module.def("stack_gradient", like_first(stack_gradient));
}

}  // namespace spcli::bindings
