// Matrix multiplication by the fastest of the libraries' algorithms. `gemm` checks its last product, and
// `burn` every one.
//
//   open gemm|burn gpu=0 a=fp16 b=fp16 d=fp16 arithmetic=fp32 matrix_units=1 layout=TN
//                  m=N n=N k=N batch=1 lda=0 ldb=0 ldd=0 candidates=8
#include "gemm/operands.h"

namespace sb {
namespace {

constexpr double kTrialSeconds = 0.03;
constexpr double kTuningSeconds = 6;  // The likeliest come first, and one fp64 product can take a second.

const std::map<std::string, Format> kFormats = {
    {"fp64", Format::fp64}, {"fp32", Format::fp32},           {"fp16", Format::fp16},
    {"bf16", Format::bf16}, {"e4m3", Format::e4m3},           {"e5m2", Format::e5m2},
    {"e2m1", Format::e2m1}, {"e4m3_fnuz", Format::e4m3_fnuz}, {"e5m2_fnuz", Format::e5m2_fnuz},
    {"int8", Format::int8}, {"int32", Format::int32}};

const std::map<std::string, Arithmetic> kArithmetics = {{"fp64", Arithmetic::fp64},
                                                        {"fp32", Arithmetic::fp32},
                                                        {"tf32", Arithmetic::tf32},
                                                        {"fp16", Arithmetic::fp16},
                                                        {"int32", Arithmetic::int32}};

Matrix matrix_in(const Request& request, const std::string& name, size_t rows, size_t columns,
                 bool transposed) {
    if (transposed) std::swap(rows, columns);
    const Format format = kFormats.at(request.text(name));
    const size_t leading = std::max<size_t>(rows, request.number("ld" + name));
    return {format, encoding_of(format), transposed, rows, columns, leading, nullptr};
}

Problem problem_in(const Request& request) {
    const size_t m = request.number("m"), n = request.number("n"), k = request.number("k");
    const std::string& layout = request.text("layout");
    return {m,
            n,
            k,
            size_t(request.number("batch")),
            matrix_in(request, "a", m, k, layout.at(0) != 'N'),
            matrix_in(request, "b", k, n, layout.at(1) != 'N'),
            matrix_in(request, "d", m, n, false),
            kArithmetics.at(request.text("arithmetic")),
            request.number("matrix_units") != 0};
}

double seconds_per_call(const Algorithm& algorithm, const Stream& stream) {
    stream.time(1, algorithm.queue);  // loads its kernels
    const double one = stream.time(1, algorithm.queue);
    const auto calls = int64_t(std::min(1000.0, kTrialSeconds / one));
    return calls < 2 ? one : stream.time(calls, algorithm.queue) / double(calls);
}

Algorithm fastest(const std::vector<Algorithm>& candidates, const Stream& stream) {
    const Stopwatch tuning;
    const Algorithm* best = nullptr;
    double best_seconds = INFINITY;
    for (const Algorithm& candidate : candidates) {
        if (best && tuning.seconds() > kTuningSeconds) break;
        try {
            const double seconds = seconds_per_call(candidate, stream);
            if (seconds < best_seconds) {
                best = &candidate;
                best_seconds = seconds;
            }
        } catch (const Unsupported&) {
        }
    }
    if (!best) throw Unsupported("the library has no algorithm for this format and shape on this GPU");
    return *best;
}

class Gemm : public Work {
  public:
    explicit Gemm(const Request& request)
        : gpu_(int(request.number("gpu"))), stream_(gpu_), operands_(problem_in(request), gpu_, stream_) {
        // rocBLAS has one algorithm. It goes first, so that the time for tuning cannot run out before it.
        std::vector<Algorithm> candidates = rocblas_algorithms(operands_.problem(), stream_);
        if (const int most = int(request.number("candidates"))) {
            const auto more = blaslt_algorithms(operands_.problem(), gpu_, stream_, most);
            candidates.insert(candidates.end(), more.begin(), more.end());
        }
        algorithm_ = fastest(candidates, stream_);
        operands_.poison_product();
        about.text("algorithm", algorithm_.name);
    }

    double run(int64_t calls) override { return stream_.time(calls, algorithm_.queue); }
    Tally check() override { return operands_.check_product(); }

  protected:
    int gpu_;
    Stream stream_;
    Operands operands_;
    Algorithm algorithm_;
};

class Burn : public Gemm {
  public:
    explicit Burn(const Request& request) : Gemm(request), wrong_(gpu_, stream_) {
        algorithm_.queue();
        first_ = operands_.check_product();
        operands_.keep_product();
    }

    double run(int64_t calls) override {
        return stream_.time(calls, [&] {
            algorithm_.queue();
            compared_ += operands_.compare_with_kept(wrong_);
        });
    }

    Tally check() override { return first_.wrong ? first_ : Tally{wrong_.read(), compared_}; }

  private:
    Counter wrong_;
    Tally first_;
    uint64_t compared_ = 0;
};

const Offer<Gemm> gemm("gemm");
const Offer<Burn> burn("burn");

}  // namespace
}  // namespace sb
