#ifndef EXPLORER_WRAP_H
#define EXPLORER_WRAP_H

/* A stand-in ignores most of its arguments. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

/* Defines the function that the library gets when it calls `name`. mk/explorer.mk finds these by symbol. */
#define WRAP(type, name, ...)                                                                                \
    type __wrap_##name(__VA_ARGS__);                                                                         \
    type __wrap_##name(__VA_ARGS__)

#endif
