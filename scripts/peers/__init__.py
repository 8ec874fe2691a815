"""`python -m scripts.peers`: our decoder against OpenVINO GenAI and ONNX Runtime GenAI."""
