// It reads and rounds numbers by other means than sb does, and as coarsely as GPUs are known to.
// Of its three algorithms the second is the fastest: 40 MFLOPS with tensor cores, and 4 without.
//
//   FAKE_LEAD      by how many percent the second beats the first
//   FAKE_UNSTEADY  a bit for each algorithm whose last digit varies from call to call
#include <cublasLt.h>

#include <algorithm>
#include <cstring>

struct Operation {
    cublasComputeType_t compute;
    cudaDataType scale;
    uint64_t set[7] = {};
};

struct Layout {
    cudaDataType type;
    size_t rows, columns, leading;
    uint64_t set[2] = {1, 0};
};

struct Preference {
    uint64_t set[2] = {0, ~uint64_t(0)};
};

namespace {

template <class Object>
cublasStatus_t create(Object** place, Object object) {
    *place = new Object(object);
    return CUBLAS_STATUS_SUCCESS;
}

template <class Object>
cublasStatus_t destroy(Object* object) {
    delete object;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set(uint64_t& field, const void* value, size_t size, size_t documented_size) {
    if (size != documented_size) return CUBLAS_STATUS_INVALID_VALUE;
    field = 0;
    std::memcpy(&field, value, size);
    return CUBLAS_STATUS_SUCCESS;
}

template <class To, class From>
To same_bits(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

float cut(double value, int mantissa_bits) {
    return same_bits<float>(same_bits<uint32_t>(float(value)) & ~0u << (23 - mantissa_bits));
}

double read(const void* data, cudaDataType type, size_t index) {
    const auto* bytes = static_cast<const uint8_t*>(data);
    static const double fp4[] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
    switch (type) {
        case CUDA_R_64F:
            return static_cast<const double*>(data)[index];
        case CUDA_R_32F:
            return static_cast<const float*>(data)[index];
        case CUDA_R_16F:
            return static_cast<const _Float16*>(data)[index];
        case CUDA_R_16BF:
            return same_bits<float>(uint32_t(static_cast<const uint16_t*>(data)[index]) << 16);
        case CUDA_R_32I:
            return static_cast<const int32_t*>(data)[index];
        case CUDA_R_8I:
            return int8_t(bytes[index]);
        case CUDA_R_8F_E5M2:
            return same_bits<_Float16>(uint16_t(bytes[index] << 8));
        case CUDA_R_8F_E4M3:
            return 256 * double(same_bits<_Float16>(
                             uint16_t((bytes[index] & 0x80) << 8 | (bytes[index] & 0x7f) << 7)));
        default:
            return fp4[bytes[index / 2] >> index % 2 * 4 & 15];
    }
}

void write(void* data, cudaDataType type, size_t index, double value) {
    if (type == CUDA_R_64F) static_cast<double*>(data)[index] = value;
    if (type == CUDA_R_32F) static_cast<float*>(data)[index] = float(value);
    if (type == CUDA_R_16F) static_cast<_Float16*>(data)[index] = _Float16(value);
    if (type == CUDA_R_16BF)
        static_cast<uint16_t*>(data)[index] = uint16_t((same_bits<uint32_t>(float(value)) + 0x8000) >> 16);
    if (type == CUDA_R_32I) static_cast<int32_t*>(data)[index] = int32_t(value);
}

// Row by row of A, or column by column of B.
std::vector<double> unpacked(const void* data, const Layout& layout, size_t batch, bool along_columns,
                             const Operation& operation) {
    std::vector<double> values;
    const size_t lines = along_columns ? layout.columns : layout.rows,
                 length = along_columns ? layout.rows : layout.columns;
    for (size_t line = 0; line < lines; ++line) {
        for (size_t i = 0; i < length; ++i) {
            const size_t index = along_columns ? i + line * layout.leading : line + i * layout.leading;
            const double value = read(data, layout.type, batch * layout.set[1] + index);
            values.push_back(operation.compute == CUBLAS_COMPUTE_32F_FAST_TF32 ? cut(value, 10) : value);
        }
    }
    return values;
}

__attribute__((no_sanitize("address", "undefined"))) double dot(const double* a, const double* b, size_t k,
                                                                const Operation& operation) {
    double sum = 0;
    for (size_t i = 0; i < k; ++i) {
        sum += a[i] * b[i];
        if (operation.compute == CUBLAS_COMPUTE_16F) sum = _Float16(sum);
        if (operation.scale == CUDA_R_32F) sum = float(sum);
        if (operation.set[CUBLASLT_MATMUL_DESC_FAST_ACCUM] && i % 32 == 31) sum = cut(sum, 13);
    }
    return sum;
}

}  // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle, 0); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatmulDescDestroy(Operation* operation) { return destroy(operation); }
cublasStatus_t cublasLtMatrixLayoutDestroy(Layout* layout) { return destroy(layout); }
cublasStatus_t cublasLtMatmulPreferenceCreate(Preference** preference) { return create(preference, {}); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(Preference* preference) { return destroy(preference); }

cublasStatus_t cublasLtMatmulDescCreate(Operation** operation, cublasComputeType_t compute,
                                        cudaDataType scale) {
    const cudaDataType scales[] = {CUDA_R_64F, CUDA_R_32F, CUDA_R_32F, CUDA_R_16F, CUDA_R_32I};
    return scale == scales[compute] ? create(operation, {compute, scale}) : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatrixLayoutCreate(Layout** layout, cudaDataType type, uint64_t rows, uint64_t columns,
                                          int64_t leading) {
    return uint64_t(leading) < rows ? CUBLAS_STATUS_INVALID_VALUE
                                    : create(layout, {type, rows, columns, size_t(leading)});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(Operation* operation, cublasLtMatmulDescAttributes_t key,
                                              const void* value, size_t size) {
    const size_t sizes[] = {4, 4, 1, 4, 4, 8, 8};
    return set(operation->set[key], value, size, sizes[key]);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(Layout* layout, int key, const void* value, size_t size) {
    return set(layout->set[key], value, size, key == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT ? 4 : 8);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(Preference* preference,
                                                    cublasLtMatmulPreferenceAttributes_t key,
                                                    const void* value, size_t size) {
    return set(preference->set[key], value, size, 8);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, Operation* operation, Layout* a, Layout*,
                                              Layout*, Layout*, Preference* preference, int most,
                                              cublasLtMatmulHeuristicResult_t* found, int* count) {
    const int needed[] = {0, 0, 0, 80, 0, 75, 89, 89, 100};
    const bool tn =
        operation->set[CUBLASLT_MATMUL_DESC_TRANSA] && !operation->set[CUBLASLT_MATMUL_DESC_TRANSB];
    const bool scaled = operation->set[CUBLASLT_MATMUL_DESC_A_SCALE_MODE] &&
                        operation->set[CUBLASLT_MATMUL_DESC_B_SCALE_MODE];
    if (fake::setting("FAKE_CAPABILITY", 80) < needed[a->type] || (a->type >= CUDA_R_8I && !tn) ||
        scaled != (a->type == CUDA_R_4F_E2M1)) {
        return CUBLAS_STATUS_NOT_SUPPORTED;
    }
    const double peak =
        preference->set[CUBLASLT_MATMUL_PREF_IMPL_MASK] & CUBLASLT_NUMERICAL_IMPL_FLAGS_TENSOR_OP_MASK ? 4e7
                                                                                                       : 4e6;
    const double shares[] = {100.0 / (100 + fake::setting("FAKE_LEAD", 100)), 1, 0.25};
    const int unsteady = fake::setting("FAKE_UNSTEADY", 0);
    for (*count = 0; *count < 3 && *count < most; ++*count)
        found[*count] = {{peak * shares[*count], !(unsteady >> *count & 1)}, CUBLAS_STATUS_SUCCESS};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, Operation* operation, const void* alpha, const void* a,
                              Layout* of_a, const void* b, Layout* of_b, const void* beta, const void*,
                              Layout*, void* d, Layout* of_d, const cublasLtMatmulAlgo_t* algorithm, void*,
                              size_t, cudaStream_t stream) {
    const bool a_transposed = operation->set[CUBLASLT_MATMUL_DESC_TRANSA],
               b_transposed = operation->set[CUBLASLT_MATMUL_DESC_TRANSB];
    const size_t m = of_d->rows, n = of_d->columns, k = a_transposed ? of_a->rows : of_a->columns;
    if (read(beta, operation->scale, 0) != 0) return CUBLAS_STATUS_INVALID_VALUE;
    double scale = read(alpha, operation->scale, 0);
    for (int key : {CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER}) {
        const size_t lines = key == CUBLASLT_MATMUL_DESC_A_SCALE_POINTER ? m : n;
        const size_t last = of_d->set[0] * ((lines + 127) / 128 * 128) * ((k + 63) / 64 * 4) - 1;
        if (operation->set[key])
            scale *= read(reinterpret_cast<void*>(operation->set[key]), CUDA_R_8F_E4M3, last);
    }
    for (size_t batch = 0; batch < of_d->set[0]; ++batch) {
        const auto rows = unpacked(a, *of_a, batch, a_transposed, *operation),
                   columns = unpacked(b, *of_b, batch, !b_transposed, *operation);
        // A real GPU would accept so many zeros, and run cooler and faster than it does on real work.
        if (size_t(std::count(rows.begin(), rows.end(), 0.0)) > rows.size() / 4)
            return CUBLAS_STATUS_INVALID_VALUE;
        for (size_t i = 0; i < m * n; ++i) {
            const double value = scale * dot(&rows.at(i % m * k), &columns.at(i / m * k), k, *operation);
            write(d, of_d->type, batch * of_d->set[1] + i % m + i / m * of_d->leading, value);
        }
    }
    const size_t last = (of_d->set[0] - 1) * of_d->set[1] + m - 1 + (n - 1) * of_d->leading;
    // An error of four times an element's typical size, or of the smallest that there is.
    if (fake::faulty("matmul"))
        write(d, of_d->type, last, read(d, of_d->type, last) + 4 * std::sqrt(double(k)));
    static int calls = 0;
    if (fake::faulty("matmul-bit") || (!algorithm->steady && ++calls % 2)) *static_cast<char*>(d) ^= 1;
    fake::spend(stream, 2.0 * double(m * n * k * of_d->set[0]) / algorithm->flops);
    return CUBLAS_STATUS_SUCCESS;
}
