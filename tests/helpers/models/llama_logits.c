// Usage: llama_logits MODEL.gguf TOKEN...
// Writes llama.cpp's logits after each token to standard output, as f32. The KV cache is f32 too.

#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
  llama_backend_init();
  struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (!model) return 1;

  int count = argc - 2;
  struct llama_context_params options = llama_context_default_params();
  if (count > (int)options.n_ctx) options.n_ctx = options.n_batch = count;
  options.n_threads = options.n_threads_batch = 1;
  options.type_k = options.type_v = GGML_TYPE_F32;
  options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  struct llama_context *context = llama_init_from_model(model, options);
  if (!context) return 1;

  struct llama_batch batch = llama_batch_init(count, 0, 1);
  batch.n_tokens = count;
  for (int row = 0; row < count; row++) {
    batch.token[row] = atoi(argv[2 + row]);
    batch.pos[row] = row;
    batch.n_seq_id[row] = 1;
    batch.seq_id[row][0] = 0;
    batch.logits[row] = true;
  }
  if (llama_decode(context, batch)) return 1;

  size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  return fwrite(llama_get_logits(context), sizeof(float) * vocabulary, count, stdout) != count;
}
