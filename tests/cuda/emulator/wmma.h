// Tensor cores. CUDA leaves a fragment's layout open; here each lane holds one run of the row-major elements.
#pragma once

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int m, int n, int k, class T, class Layout = void>
struct fragment {
  static constexpr int rows = std::is_same_v<Use, matrix_b> ? k : m;
  static constexpr int columns = std::is_same_v<Use, matrix_a> ? k : n;
  static constexpr int num_elements = rows * columns / emulator::kWarpSize;
  static constexpr layout_t layout = std::is_same_v<Layout, col_major> ? mem_col_major : mem_row_major;
  T x[num_elements];
};

// Where this lane's element `i` is in memory.
template <class Fragment, class T>
UNCHECKED T* locate(T* matrix, unsigned stride, layout_t layout, int i) {
  if (uintptr_t(matrix) % 32 || stride * sizeof(T) % 16) emulator::fail("misaligned wmma pointer or stride");
  int element = emulator::lane() * Fragment::num_elements + i;
  int row = element / Fragment::columns, column = element % Fragment::columns;
  return matrix + (layout == mem_row_major ? row * stride + column : column * stride + row);
}

template <class Fragment, class T>
UNCHECKED void fill_fragment(Fragment& fragment, T value) {
  for (auto& element : fragment.x) element = value;
}

template <class Fragment, class T>
void load_matrix_sync(Fragment& fragment, const T* matrix, unsigned stride, layout_t layout = Fragment::layout) {
  static_assert(std::is_same_v<T, std::decay_t<decltype(fragment.x[0])>>);
  for (int i = 0; i < Fragment::num_elements; ++i) fragment.x[i] = *locate<Fragment>(matrix, stride, layout, i);
}

template <class Fragment, class T>
void store_matrix_sync(T* matrix, const Fragment& fragment, unsigned stride, layout_t layout) {
  static_assert(std::is_same_v<T, std::decay_t<decltype(fragment.x[0])>>);
  for (int i = 0; i < Fragment::num_elements; ++i) *locate<Fragment>(matrix, stride, layout, i) = fragment.x[i];
}

template <class C, class A, class B>
UNCHECKED void mma_sync(C& result, const A& a, const B& b, const C& addend) {
  constexpr int a_count = A::num_elements, b_count = B::num_elements;
  emulator::Offer offer;
  for (int i = 0; i < a_count; ++i) offer.elements[i] = a.x[i];
  for (int i = 0; i < b_count; ++i) offer.elements[a_count + i] = b.x[i];
  const emulator::Meeting& warp = emulator::meet(emulator::WarpOperation::kMultiply, emulator::kWholeWarp, offer);
  if (warp.lanes != emulator::kWholeWarp) emulator::fail("mma_sync needs all 32 lanes");

  int first = emulator::lane() * C::num_elements;
  for (int i = 0; i < C::num_elements; ++i) {
    int row = (first + i) / C::columns, column = (first + i) % C::columns;
    float sum = addend.x[i];
    for (int k = 0; k < A::columns; ++k) {
      int in_a = row * A::columns + k, in_b = k * B::columns + column;
      sum += warp.offers[in_a / a_count].elements[in_a % a_count] *
             warp.offers[in_b / b_count].elements[a_count + in_b % b_count];
    }
    result.x[i] = sum;
  }
}

}  // namespace nvcuda::wmma
