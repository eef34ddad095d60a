# DGX Spark, 128 GB shared by CPU and GPU: several profiles loaded at once.
#
# Each request runs on the profile expected to finish it soonest, and a conversation's cache
# follows it where the model allows. Each process holds its own copy of the weights.
# File names are placeholders; paths start at this file's folder.
memory: 100GiB # leaves the rest to the system

models:
  glimmer:
    aliases: [default] # takes any model name that a client sends
    # A process's prompt cache may take 8 GiB by default, from the same memory as the weights.
    args: -m glimmer-Q4_K_M.gguf -c 131072 -ngl 99 -fa on -np 1 --cache-ram 4096
    profiles:
      # The first profile is used until there is evidence for another. `off` needs no entry.
      dflash:
        args: -md dflash.gguf --spec-type draft-dflash --spec-draft-n-max 15
      # Needs no drafter file. It pays where the answer copies the prompt, as code edits do.
      ngram:
        args: --spec-type ngram-simple

  embeddings:
    args: -m embeddings-Q8_0.gguf -c 8192 -ngl 99 --embeddings
    ttl: 30m # unloaded when idle this long
