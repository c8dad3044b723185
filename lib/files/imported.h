/* What an import's notes tell an export. */
#ifndef FILES_IMPORTED_H
#define FILES_IMPORTED_H

#include "files/plan.h"

/* A safetensors file whose tensors became entries. */
struct model_file {
    struct buffer path;
    const char *name; /* the path, spelled as an entry */
    const char *header;
    struct safetensors parsed;
};

/* Empty when zeroed, and for a trainer's checkpoint. */
struct imported {
    ARRAY(struct model_file) files;
    const char *index; /* the entry that is their index, or NULL */
    struct buffer headers;
    json_t *file_of_tensor;
};

/* Checks that the checkpoint has every tensor that the headers name. Free the result even on failure. */
s3ckpt_status imported_load(struct imported *imported, const struct export_plan *plan, s3ckpt_error *error);
void imported_free(struct imported *imported);

/* The file that an entry came from, or NULL. */
const struct model_file *imported_file_of(const struct imported *imported, const char *entry);
/* The permission bits that an entry's file or folder must not get. */
mode_t imported_withheld(const struct export_plan *plan, const char *entry);
/* Gives the output the permissions of the entry's file or folder. */
void imported_permissions(const struct export_plan *plan, const char *entry, struct output *output);
/* Adds the file to the plan, byte for byte as it was. */
s3ckpt_status imported_rebuild(const struct model_file *file, struct export_plan *plan, s3ckpt_error *error);

#endif
