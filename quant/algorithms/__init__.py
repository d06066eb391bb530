"""How codes are chosen: fitting, calibration, GPTQ rounding and mixed widths."""
