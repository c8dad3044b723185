/* An export reads the attributes that an import stored, in order to rebuild the files as they were. */
#ifndef FILES_IMPORTED_H
#define FILES_IMPORTED_H

#include "files/plan.h"

/* A model file is a safetensors file whose tensors became entries. */
struct model_file {
    struct buffer path;
    const char *name; /* This is the path, spelled as an entry's name. */
    const char *header;
    struct safetensors parsed;
};

/* This is empty when zeroed, and stays so for a checkpoint that a trainer saved. */
struct imported {
    ARRAY(struct model_file) files;
    const char *index; /* This names the entry that is the files' index, or is NULL. */
    struct buffer headers;
    json_t *file_of_tensor;
};

/* Loads the headers, and checks that every tensor in them exists. Free the result even on failure. */
s3ckpt_status imported_load(struct imported *imported, const struct export_plan *plan, s3ckpt_error *error);
void imported_free(struct imported *imported);

/* Returns the file that an entry came from, or NULL. */
const struct model_file *imported_file_of(const struct imported *imported, const char *entry);
/* Returns the permission bits that an entry's file or folder must not get. */
mode_t imported_denied(const struct export_plan *plan, const char *entry);
/* Gives the output the permissions of the entry's file or folder. */
void imported_permissions(const struct export_plan *plan, const char *entry, struct output *output);
/* Adds the file to the plan, byte for byte as it was. */
s3ckpt_status imported_rebuild(const struct model_file *file, struct export_plan *plan, s3ckpt_error *error);

#endif
