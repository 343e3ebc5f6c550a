"""The names under which earlier releases pickled PaddleNLP's converted layers."""

from paddle_fp4.integrations import lora, refined_recompute

_Plain, _Column, _Row = lora.Plain, lora.Column, lora.Row
_ColumnSequence, _RowSequence = lora.ColumnSequence, lora.RowSequence
_RefinedColumn, _RefinedRow = refined_recompute.Column, refined_recompute.Row
_RefinedColumnSequence, _RefinedRowSequence = refined_recompute.ColumnSequence, refined_recompute.RowSequence
