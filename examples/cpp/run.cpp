// Loads an AOTInductor package and runs it on one row of logits. No Python is involved.
#include <ATen/ATen.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <limits>

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: run PACKAGE.pt2\n";
    return 2;
  }
  // Four equal logits, and the rest filtered out: the entropy is log(4).
  at::Tensor logits = at::full({1, 64}, -std::numeric_limits<float>::infinity());
  logits.narrow(1, 0, 4).fill_(100);
  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  std::cout << "entropy " << model.run({logits})[0].item<float>() << "\n";
}
