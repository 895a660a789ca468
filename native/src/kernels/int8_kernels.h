/* Packs and unpacks one block of int8.h. Included once for each instruction set and float type.
 *
 * The including file defines REAL, BITS (the signed integer of that size), BITS_MAX and NAME. The
 * loops choose by masks and compare bits as integers, which lets the compiler vectorise them all.
 * Values are divided by the largest, because its reciprocal may overflow or be subnormal. */

INLINE BITS NAME(bits_of)(REAL value) {
    BITS bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE REAL NAME(from_bits)(BITS bits) {
    REAL value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE BITS NAME(finite_mask)(REAL value) {
    return -(BITS)((NAME(bits_of)(value) & BITS_MAX) < NAME(bits_of)(INFINITY));
}

/* Code 126 gives exactly `largest`, so nothing finite overflows. */
INLINE REAL NAME(value_of)(int8_t code, REAL largest) { return code * ((REAL)1 / 126) * largest; }

static TARGET void NAME(pack)(char *packed, const void *data, void *error_data, uint64_t count) {
    const REAL *restrict values = data;
    REAL *restrict errors = error_data;
    int8_t *restrict codes = (int8_t *)packed + sizeof(REAL);
    BITS most = 0, all_finite = -1;
    for (uint64_t i = 0; i < count; i++) {
        BITS finite = NAME(finite_mask)(values[i]);
        BITS magnitude = NAME(bits_of)(values[i]) & BITS_MAX & finite;
        most = magnitude > most ? magnitude : most;
        all_finite &= finite;
    }
    REAL largest = NAME(from_bits)(most), divisor = most ? largest : 1;
    memcpy(packed, &largest, sizeof largest);
    /* Adding this rounds to the nearest integer, and leaves that in the lowest bits. */
    const REAL rounder = sizeof(REAL) == 4 ? 0x1.8p23 : 0x1.8p52;
    for (uint64_t i = 0; i < count; i++)
        codes[i] = (int8_t)NAME(bits_of)(values[i] / divisor * 126 + rounder);
    if (errors)
        for (uint64_t i = 0; i < count; i++)
            errors[i] = values[i] - NAME(value_of)(codes[i], largest);
    for (uint64_t i = 0; !all_finite && i < count; i++) {
        if (isfinite(values[i])) continue;
        codes[i] = isnan(values[i]) ? -128 : values[i] > 0 ? 127 : -127;
        if (errors) errors[i] = 0;
    }
}

static TARGET void NAME(unpack)(void *data, const char *packed, uint64_t count) {
    REAL *restrict values = data, largest;
    const int8_t *restrict codes = (const int8_t *)packed + sizeof(REAL);
    memcpy(&largest, packed, sizeof largest);
    uint8_t highest = 0; /* of the codes, shifted so that the three special ones come last */
    for (uint64_t i = 0; i < count; i++) {
        uint8_t shifted = (uint8_t)(codes[i] + 126);
        highest = shifted > highest ? shifted : highest;
        values[i] = NAME(value_of)(codes[i], largest);
    }
    for (uint64_t i = 0; highest > 252 && i < count; i++) {
        if (codes[i] == -128) values[i] = NAN;
        else if (abs(codes[i]) == 127) values[i] = codes[i] * (REAL)INFINITY;
    }
}

#undef REAL
#undef BITS
#undef BITS_MAX
#undef NAME
