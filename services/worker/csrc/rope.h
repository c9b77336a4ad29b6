// The cosines and sines by which rotary positions turn a head, for a list of positions.
#pragma once

#include <cmath>
#include <vector>

namespace stanchion {

class Rotations {
 public:
  explicit Rotations(std::vector<float> frequencies) : frequencies_(std::move(frequencies)) {}

  int rope_size() const { return 2 * int(frequencies_.size()); }
  int count() const { return count_; }
  // `rope_size() / 2` cosines, and then as many sines.
  const float* operator[](int index) const { return values_.data() + size_t(index) * rope_size(); }

  void clear() { count_ = 0; }
  void append(int position) {
    append_each([=](size_t) { return position; });
  }
  // `place_of` is given the index of each frequency.
  template <class PlaceOf>
  void append_each(PlaceOf place_of) {
    const size_t half = frequencies_.size(), first = count_++ * 2 * half;
    values_.resize(first + 2 * half);
    for (size_t i = 0; i < half; ++i) {
      double angle = float(place_of(i)) * frequencies_[i];
      values_[first + i] = float(std::cos(angle));
      values_[first + half + i] = float(std::sin(angle));
    }
  }

 private:
  std::vector<float> frequencies_;
  int count_ = 0;
  std::vector<float> values_;
};

}  // namespace stanchion
