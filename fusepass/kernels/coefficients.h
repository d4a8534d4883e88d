// Written by tools/fit_coefficients.py. Lowest order first.
namespace fusepass {
// log1p(r) = r + r^2 P(r), to a relative error of 4.2e-09
constexpr float kLog[] = {
    -4.999998808e-01f,
    3.333332539e-01f,
    -2.500160933e-01f,
    2.000201344e-01f,
    -1.660843045e-01f,
    1.418059617e-01f,
    -1.324750036e-01f,
    1.291472912e-01f,
    -7.623170316e-02f,
};
// exp(r) = 1 + r + r^2 P(r), to a relative error of 3.1e-09
constexpr float kExp[] = {
    4.999999404e-01f,
    1.666652113e-01f,
    4.166825861e-02f,
    8.368666284e-03f,
    1.382117160e-03f,
};
// expm1(r) = r + r^2 P(r), to a relative error of 4.3e-10
constexpr float kExpm1[] = {
    5.000000000e-01f,
    1.666666567e-01f,
    4.166649282e-02f,
    8.333546109e-03f,
    1.393232029e-03f,
    1.976178901e-04f,
};
}  // namespace fusepass
