# Builds the stand-in for cuBLASLt, and compiles the check of the product's declarations.
# make CUDA_INCLUDE=... CUBLAS_INCLUDE=... OUT=..., from this folder.
FLAGS := -std=c++17 -O2 -fPIC -Wall -Werror -isystem $(CUDA_INCLUDE) -isystem $(CUBLAS_INCLUDE)
PRODUCT := ../../../paddle_fp4/custom_ops/cuda

all: $(OUT)/stand_in.so $(OUT)/declarations.o

$(OUT)/stand_in.so: stand_in.cc Makefile
	$(CXX) $(FLAGS) -shared -pthread $< -o $@

$(OUT)/declarations.o: declarations.cc $(PRODUCT)/cublaslt_api.h Makefile
	$(CXX) $(FLAGS) -I$(PRODUCT) -c $< -o $@
