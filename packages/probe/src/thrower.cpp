// Apart from the catcher, so that the compiler cannot turn the throw into a jump.
#include "probe.hpp"

void probe::throw_through(const std::string& message, int depth, int& unwound) {
    if (depth < 0) return;
    if (depth == 0) throw Error(message);
    const Frame frame{unwound};
    throw_through(message, depth - 1, unwound);
}
