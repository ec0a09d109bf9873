// Work that needs the run-time libraries: libstdc++, libgomp and the unwinder of libgcc_s.
#include <omp.h>

#include <charconv>
#include <condition_variable>
#include <mutex>
#include <set>
#include <sstream>
#include <string_view>
#include <thread>
#include <type_traits>
#include <variant>

#include "probe.hpp"

namespace {

std::variant<int, std::string_view> parse(std::string_view token) {
    int number = 0;
    const char* last = token.data() + token.size();
    if (auto [end, error] = std::from_chars(token.data(), last, number); error == std::errc{} && end == last) {
        return number;
    }
    return token;
}

}  // namespace

std::pair<long long, std::string> probe::split_tokens(const std::string& text) {
    long long total = 0;
    std::ostringstream initials;
    const auto take = [&](auto value) {
        if constexpr (std::is_same_v<decltype(value), int>) {
            total += value;
        } else {
            initials << value.front();
        }
    };
    std::istringstream tokens(text);
    for (std::string token; tokens >> token;) std::visit(take, parse(token));
    return {total, initials.str()};
}

std::pair<long long, int> probe::parallel_sum_of_squares(int count, int threads) {
    if (threads < 1 || threads > 256) throw std::invalid_argument("threads must be from 1 to 256");
    if (count < 0 || count > 1'000'000) throw std::invalid_argument("count must be from 0 to 1000000");
    long long total = 0;
    std::set<std::thread::id> workers;
    std::mutex mutex;
    std::condition_variable arrived;
    const int dynamic = omp_get_dynamic();
    omp_set_dynamic(0);
#pragma omp parallel num_threads(threads)
    {
        {
            // GCC 12 gave wait() a new symbol version, so the audit sees a link against too new a libstdc++.
            std::unique_lock lock(mutex);
            workers.insert(std::this_thread::get_id());
            arrived.notify_all();
            arrived.wait(lock, [&] { return static_cast<int>(workers.size()) == omp_get_num_threads(); });
        }
#pragma omp for reduction(+ : total)
        for (long long i = 0; i < count; ++i) total += i * i;
    }
    omp_set_dynamic(dynamic);
    return {total, static_cast<int>(workers.size())};
}

std::pair<std::string, int> probe::catch_error(const std::string& message, int depth) {
    if (depth < 0 || depth > 1000) throw std::invalid_argument("depth must be from 0 to 1000");
    int unwound = 0;
    try {
        throw_through(message, depth, unwound);
    } catch (const std::runtime_error& error) {
        return {error.what(), unwound};
    }
    throw std::logic_error("nothing was thrown");
}
