/*
 * gpu_round_trip IN.safetensors ROOT OUT.safetensors
 * Loads each f32 tensor into a GPU allocation of its own, saves them as step 1, overwrites them, restores
 * them through a fresh root, and writes the file again from the GPU.
 */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "test/support/gpu.h"

struct tensor {
    void *data;
    long offset;
    size_t size;
};

static ARRAY(struct tensor) tensors;
static s3ckpt_error error;

static void require(bool holds, const char *what)
{
    if (!holds) {
        fprintf(stderr, "%s failed. %s\n", what, error.message);
        exit(1);
    }
}
#define REQUIRE(condition) require(condition, #condition)
#define OK(call) require((call) == S3CKPT_OK, #call)

static json_int_t item(const json_t *object, const char *key, size_t index)
{
    return json_integer_value(json_array_get(json_object_get(object, key), index));
}

/* Copies the header to `out`, and allocates and describes its tensors. */
static void read_header(FILE *in, FILE *out, s3ckpt_state *state)
{
    uint64_t length;
    REQUIRE(fread(&length, 8, 1, in) == 1);
    char *text = malloc(length);
    REQUIRE(text && fread(text, length, 1, in) == 1);
    REQUIRE(fwrite(&length, 8, 1, out) == 1 && fwrite(text, length, 1, out) == 1);
    json_t *header = json_loadb(text, length, 0, NULL), *entry;
    const char *name;
    json_object_del(header, "__metadata__");
    json_object_foreach(header, name, entry)
    {
        json_int_t start = item(entry, "data_offsets", 0);
        size_t size = (size_t)(item(entry, "data_offsets", 1) - start);
        s3ckpt_tensor tensor = S3CKPT_TENSOR(.data = gpu_alloc(size), .dtype = S3CKPT_F32,
                                             .ndim = (int)json_array_size(json_object_get(entry, "shape")));
        REQUIRE(strcmp(json_string_value(json_object_get(entry, "dtype")), "F32") == 0);
        for (int d = 0; d < tensor.ndim; d++)
            tensor.shape[d] = item(entry, "shape", (size_t)d);
        OK(s3ckpt_add_tensor(state, name, &tensor));
        REQUIRE(array_push(&tensors, (struct tensor){tensor.data, 8 + (long)length + start, size}));
    }
    json_decref(header);
    free(text);
}

static void move_tensors(FILE *file, bool loading, CUstream stream)
{
    for (const struct tensor *t = tensors.items; t < tensors.items + tensors.count; t++) {
        void *bytes = malloc(t->size);
        REQUIRE(bytes && fseek(file, t->offset, SEEK_SET) == 0);
        if (loading) {
            REQUIRE(fread(bytes, t->size, 1, file) == 1);
            gpu_write(t->data, bytes, t->size, stream);
        } else {
            gpu_read(bytes, t->data, t->size, stream);
            REQUIRE(fwrite(bytes, t->size, 1, file) == 1);
        }
        free(bytes);
    }
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 4 && gpu_start() > 0);
    FILE *in = fopen(argv[1], "rb"), *out = fopen(argv[3], "wb");
    REQUIRE(in && out);
    CUstream stream = gpu_stream_new();
    s3ckpt_state *state;
    s3ckpt_root *root;
    OK(s3ckpt_state_new(&state));
    read_header(in, out, state);
    move_tensors(in, true, stream);

    OK(s3ckpt_open(&root, argv[2], NULL, &error));
    OK(s3ckpt_save(root, 1, state, stream, NULL, NULL, &error));
    OK(s3ckpt_fence(root, stream, &error));
    for (size_t i = 0; i < tensors.count; i++)
        gpu_fill(tensors.items[i].data, tensors.items[i].size, 0, stream);
    OK(s3ckpt_close(root, &error));

    OK(s3ckpt_open(&root, argv[2], NULL, &error));
    OK(s3ckpt_restore(root, 1, state, stream, NULL, NULL, &error));
    OK(s3ckpt_close(root, &error));
    s3ckpt_state_free(state);
    move_tensors(out, false, stream);

    struct sim_counts counts = gpu_counts();
    printf("%zu %llu %llu\n", tensors.count, (unsigned long long)counts.bytes_to_host,
           (unsigned long long)counts.bytes_to_device);
    REQUIRE(fclose(in) == 0 && fclose(out) == 0 && counts.violations == 0);
    return 0;
}
