// all_gather_matmul: multiplies this rank's rows while they are copied to the others, then each other
// rank's as they land. The rows are `x`, or the buffers of a packed tensor. With no `b` it only gathers.
#include "arguments.h"
#include "group.h"
#include "scales.h"

namespace fp4::peer {
namespace {

constexpr const char* kRowInputs[] = {
    "x", "codes", "scales", "tensor_scale", "outlier_index", "outlier_value", "bounds", "folded_scales"};

// An input with one entry for each row. The window holds every rank's, in rank order.
struct Field {
  std::string_view name;
  const void* own;
  int64_t row_bytes, offset;
  void* gathered;  // null if not wanted
};

class Gather {
 public:
  explicit Gather(Call& call) : call_(call), operation_(call) {
    const bool is_packed = call.has("codes");
    call.require(is_packed != call.has("x"), "either x or codes must be given");
    if (is_packed) packed_ = read_packed(call);
    rows_ = is_packed ? packed_.rows : call.input("x").shape[0];
    call.require(!is_packed || (packed_.granularity != Granularity::channel &&
                                packed_.granularity != Granularity::tile),
                 "scales that span rows can't be gathered");
    for (const std::string_view name : kRowInputs) {
      if (travels(name)) add_field(name);
    }
    if (call.has("b")) read_product();
  }

  void run() {
    operation_.run(layout_.bytes, [&] { send(); }, [&] { receive(); });
  }

 private:
  bool travels(std::string_view name) const {
    if (!call_.has(name)) return false;
    if (name == "x" || name == "codes") return true;
    if (name == "tensor_scale") return packed_.tensor_scale_stride;
    const bool by_tensor = packed_.granularity == Granularity::tensor;
    call_.require(!by_tensor || name == "scales", "outliers chosen over all rows can't be gathered");
    return !by_tensor;
  }

  void add_field(std::string_view name) {
    const Fp4Tensor& input = call_.input(name);
    call_.require(input.rank > 0, "a gathered input needs an axis of rows");
    Shape shape(input.shape, input.shape + input.rank);
    shape[0] *= operation_.size;
    int64_t row_bytes = size_of(input.dtype);
    for (int axis = 1; axis < input.rank; ++axis) row_bytes *= shape[axis];
    const bool is_kept = operation_.finishes() && call_.integer("keep");
    void* gathered = is_kept ? call_.output("all_" + std::string(name), input.dtype, shape).data : nullptr;
    fields_.push_back({name, input.data, row_bytes, layout_.add(shape[0] * row_bytes), gathered});
  }

  void read_product() {
    gemm_.b = read_operand(call_, "b");
    gemm_.depth = call_.integer("depth");
    gemm_.alpha = call_.real("alpha", 1.f);
    gemm_.bias = call_.optional("bias", kFloats, {gemm_.b.rows});
    if (call_.has("x")) {
      call_.input("x", kFloats, {-1, gemm_.depth});
      column_factors_ = call_.factors("column_factors", gemm_.depth);
    } else {
      call_.require(packed_.cols == gemm_.depth, "cols must equal depth");
      call_.require(!call_.has("column_factors"), "column_factors go with a plain x only");
    }
    if (!operation_.finishes()) return;
    gemm_.out =
        call_.output("out", call_.float_dtype("dtype", DType::f32), {operation_.size * rows_, gemm_.b.rows});
  }

  void send() {
    Window& window = operation_.window();
    const int64_t first = operation_.rank() * rows_;
    // The copy stream reads the window alone, so the framework may reuse the inputs' memory at once.
    for (const Field& field : fields_) {
      window.copy(operation_.stream(), window.at(offset(field, first)), field.own, rows_ * field.row_bytes);
    }
    void* copies = operation_.fork();
    for (int step = 1; step < operation_.size; ++step) {
      const int to = operation_.after(step);
      for (const Field& field : fields_) {
        window.put(copies, to, offset(field, first), offset(field, first), rows_ * field.row_bytes);
      }
      window.mark_sent(copies, to, 0);
    }
  }

  void receive() {
    Window& window = operation_.window();
    const int64_t all_rows = operation_.size * rows_;
    for (int step = 0; step < operation_.size; ++step) {
      const int from = operation_.after(-step);
      if (step > 0) window.await(operation_.stream(), from, 0);
      if (operation_.splits) multiply(from * rows_, rows_);
    }
    if (!operation_.splits) multiply(0, all_rows);
    for (const Field& field : fields_) {
      if (!field.gathered) continue;
      window.copy(operation_.stream(), field.gathered, window.at(field.offset), all_rows * field.row_bytes);
    }
  }

  void multiply(int64_t first, int64_t rows) const {
    if (!gemm_.out.data) return;
    GemmArgs args = gemm_;
    args.a = call_.has("x") ? plain_operand(first, rows) : packed_operand(first, rows);
    if (call_.has("folded_scales")) args.alpha *= kFoldFactor;
    args.out.data = static_cast<char*>(args.out.data) + first * args.b.rows * size_of(args.out.dtype);
    call_.kernels().gemm(call_.context(), args);
  }

  // This and the next are `left_operand` of core/operand.py, for rows in the window.
  Operand plain_operand(int64_t first, int64_t rows) const {
    const Input values{find("x", first), call_.input("x").dtype};
    const int64_t depth = gemm_.depth;
    if (!column_factors_.data) return {values, rows, depth};
    const int64_t stride = round_up(depth, kOperandAlignment);
    const Context& context = call_.context();
    CastTransposeArgs args{};
    args.source = {values.data, nullptr, values.dtype, rows, depth, depth};
    args.format = Format::e5m2;
    args.scaling = Scaling::pow2;
    args.straight = {column_factors_, context.scratch<uint8_t>(rows * stride), stride,
                     context.scratch<float>(1)};
    call_.kernels().cast_transpose(context, args);
    return {{args.straight.codes, DType::e5m2}, rows, stride, false, {args.straight.scale, 0}, true};
  }

  Operand packed_operand(int64_t first, int64_t rows) const {
    const Packed in = packed_rows(first, rows);
    if (in.outliers.bounds && !in.outliers.folded_scales) {
      return expanded(in, Expansion::values, call_.float_dtype("x_dtype", DType::f32), in.cols);
    }
    const DType dtype = operand_dtype(in.format);
    const int64_t stride = round_up(in.cols, kOperandAlignment);
    const bool is_ready = !is_four_bit(in.format) && stride == in.cols;
    Operand a =
        is_ready ? Operand{{in.codes, dtype}, rows, stride} : expanded(in, Expansion::operand, dtype, stride);
    if (is_block(in.format)) {
      a.scales = {in.tensor_scale, in.tensor_scale_stride};
    } else {
      const void* scales = in.outliers.folded_scales ? in.outliers.folded_scales : in.scales;
      a.scales = {static_cast<const float*>(scales), in.granularity == Granularity::token};
    }
    return a;
  }

  Operand expanded(const Packed& in, Expansion expansion, DType dtype, int64_t stride) const {
    void* values = call_.context().scratch<char>(in.rows * stride * size_of(dtype));
    call_.kernels().expand(call_.context(), {in, expansion, false, {values, dtype}, stride});
    return {{values, dtype}, in.rows, stride};
  }

  Packed packed_rows(int64_t first, int64_t rows) const {
    Packed p = packed_;
    const auto move = [&](std::string_view name, auto*& pointer) {
      if (void* row = find(name, first)) pointer = static_cast<std::decay_t<decltype(pointer)>>(row);
    };
    p.rows = rows;
    move("codes", p.codes);
    move("scales", p.scales);
    move("tensor_scale", p.tensor_scale);
    move("outlier_index", p.outliers.index.data);
    move("outlier_value", p.outliers.value.data);
    move("bounds", p.outliers.bounds);
    move("folded_scales", p.outliers.folded_scales);
    return p;
  }

  // Null for an input that does not travel.
  void* find(std::string_view name, int64_t row) const {
    for (const Field& field : fields_) {
      if (field.name == name) return operation_.window().at(offset(field, row));
    }
    return nullptr;
  }

  static int64_t offset(const Field& field, int64_t row) { return field.offset + row * field.row_bytes; }

  Call& call_;
  Operation operation_;
  int64_t rows_;  // of each rank
  Packed packed_{};
  Layout layout_;
  std::vector<Field> fields_;
  GemmArgs gemm_{};
  Factors column_factors_{};
};

const Op kOp{"all_gather_matmul", "x " FP4_PACKED_BUFFERS " b b_scales column_factors bias",
             "out all_x all_codes all_scales all_tensor_scale all_outlier_index all_outlier_value all_bounds "
             "all_folded_scales",
             [](Call& call) { Gather(call).run(); }};

}  // namespace
}  // namespace fp4::peer
