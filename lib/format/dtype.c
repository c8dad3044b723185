#include "base/size.h"

static const struct {
    s3ckpt_dtype dtype;
    const char *name;
} dtypes[] = {
    {S3CKPT_F32, "f32"},         {S3CKPT_BF16, "bf16"},
    {S3CKPT_U8, "u8"},           {S3CKPT_F16, "f16"},
    {S3CKPT_F64, "f64"},         {S3CKPT_I8, "i8"},
    {S3CKPT_I16, "i16"},         {S3CKPT_I32, "i32"},
    {S3CKPT_I64, "i64"},         {S3CKPT_U16, "u16"},
    {S3CKPT_U32, "u32"},         {S3CKPT_U64, "u64"},
    {S3CKPT_C32, "c32"},         {S3CKPT_C64, "c64"},
    {S3CKPT_C128, "c128"},       {S3CKPT_BOOL, "bool"},
    {S3CKPT_F8_E4M3, "f8_e4m3"}, {S3CKPT_F8_E4M3_FNUZ, "f8_e4m3_fnuz"},
    {S3CKPT_F8_E5M2, "f8_e5m2"}, {S3CKPT_F8_E5M2_FNUZ, "f8_e5m2_fnuz"},
    {S3CKPT_F8_E8M0, "f8_e8m0"}, {S3CKPT_F4_E2M1_X2, "f4_e2m1_x2"},
};

const char *s3ckpt_dtype_name(s3ckpt_dtype dtype)
{
    for (size_t i = 0; i < COUNT_OF(dtypes); i++)
        if (dtypes[i].dtype == dtype)
            return dtypes[i].name;
    return NULL;
}

size_t s3ckpt_dtype_size(s3ckpt_dtype dtype)
{
    return s3ckpt_dtype_name(dtype) ? (size_t)dtype >> 11 : 0;
}
