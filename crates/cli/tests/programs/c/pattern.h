/* Data in which no two words are alike, so that a check finds a misplaced piece as well as a wrong one. */
#include <stddef.h>
#include <stdint.h>

enum { WORD = sizeof(uint64_t) };

static inline uint64_t pattern_word(uint64_t seed, size_t index) { return ((seed + 1) << 32 | index) * 0x9e3779b97f4a7c15; }

static inline void fill_pattern(void *at, size_t length, uint64_t seed)
{
	for (size_t i = 0; i < length / WORD; i++) ((uint64_t *)at)[i] = pattern_word(seed, i);
}

/* Whether memory holds the pattern of `seed`, from its word `first` on. */
static inline bool has_pattern(const void *at, size_t length, uint64_t seed, size_t first)
{
	for (size_t i = 0; i < length / WORD; i++)
		if (((const uint64_t *)at)[i] != pattern_word(seed, first + i)) return false;
	return true;
}
