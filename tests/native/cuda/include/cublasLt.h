// As much of cuBLASLt as sb uses, on the CPU.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

enum cublasStatus_t {
    CUBLAS_STATUS_SUCCESS,
    CUBLAS_STATUS_ALLOC_FAILED,
    CUBLAS_STATUS_INVALID_VALUE,
    CUBLAS_STATUS_ARCH_MISMATCH,
    CUBLAS_STATUS_NOT_SUPPORTED,
};
enum cudaDataType {
    CUDA_R_64F,
    CUDA_R_32F,
    CUDA_R_16F,
    CUDA_R_16BF,
    CUDA_R_32I,
    CUDA_R_8I,
    CUDA_R_8F_E4M3,
    CUDA_R_8F_E5M2,
    CUDA_R_4F_E2M1
};
enum cublasComputeType_t {
    CUBLAS_COMPUTE_64F,
    CUBLAS_COMPUTE_32F,
    CUBLAS_COMPUTE_32F_FAST_TF32,
    CUBLAS_COMPUTE_16F,
    CUBLAS_COMPUTE_32I
};
enum { CUBLAS_OP_N, CUBLAS_OP_T };
enum { CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3 = 1, CUBLASLT_NUMERICAL_IMPL_FLAGS_TENSOR_OP_MASK = 0xfe };
enum cublasLtMatmulDescAttributes_t {
    CUBLASLT_MATMUL_DESC_TRANSA,
    CUBLASLT_MATMUL_DESC_TRANSB,
    CUBLASLT_MATMUL_DESC_FAST_ACCUM,
    CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
    CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
    CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
    CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
};
enum cublasLtMatmulPreferenceAttributes_t {
    CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
    CUBLASLT_MATMUL_PREF_IMPL_MASK
};
enum { CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET };

using cublasLtHandle_t = int*;
using cublasLtMatmulDesc_t = struct Operation*;
using cublasLtMatrixLayout_t = struct Layout*;
using cublasLtMatmulPreference_t = struct Preference*;

struct cublasLtMatmulAlgo_t {
    double flops;
    bool steady;
};
struct cublasLtMatmulHeuristicResult_t {
    cublasLtMatmulAlgo_t algo;
    cublasStatus_t state;
};

cublasStatus_t cublasLtCreate(cublasLtHandle_t*);
cublasStatus_t cublasLtDestroy(cublasLtHandle_t);
cublasStatus_t cublasLtMatmulDescCreate(Operation**, cublasComputeType_t, cudaDataType);
cublasStatus_t cublasLtMatmulDescDestroy(Operation*);
cublasStatus_t cublasLtMatmulDescSetAttribute(Operation*, cublasLtMatmulDescAttributes_t, const void*,
                                              size_t);
cublasStatus_t cublasLtMatrixLayoutCreate(Layout**, cudaDataType, uint64_t rows, uint64_t columns,
                                          int64_t leading);
cublasStatus_t cublasLtMatrixLayoutDestroy(Layout*);
cublasStatus_t cublasLtMatrixLayoutSetAttribute(Layout*, int, const void*, size_t);
cublasStatus_t cublasLtMatmulPreferenceCreate(Preference**);
cublasStatus_t cublasLtMatmulPreferenceDestroy(Preference*);
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(Preference*, cublasLtMatmulPreferenceAttributes_t,
                                                    const void*, size_t);
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, Operation*, Layout* a, Layout* b, Layout* c,
                                              Layout* d, Preference*, int most,
                                              cublasLtMatmulHeuristicResult_t*, int* count);
cublasStatus_t cublasLtMatmul(cublasLtHandle_t, Operation*, const void* alpha, const void* a, Layout*,
                              const void* b, Layout*, const void* beta, const void* c, Layout*, void* d,
                              Layout*, const cublasLtMatmulAlgo_t*, void* workspace, size_t workspace_bytes,
                              cudaStream_t);
