/* Gloo's headers include this one, which Debian does not install. Only the sizes of these types matter here.
 */
#pragma once

#include <memory>

namespace gloo {

template <typename T> class NonOwningPtr { std::shared_ptr<T> pointer; };

template <typename T> class ShareableNonOwningPtr { std::shared_ptr<T> pointer; };

template <typename T> class WeakNonOwningPtr {
  public:
    WeakNonOwningPtr() = default;
    explicit WeakNonOwningPtr(const ShareableNonOwningPtr<T> &shared);

  private:
    std::weak_ptr<T> pointer;
};

} // namespace gloo
