# RTX 5090, 32 GB: one process at a time.
#
# CUDA loads the weights once per process, and two copies of a 17 GB model do not fit. The gateway
# keeps the profile that suits your traffic loaded, and swaps only when that repays the load.
# File names are placeholders; paths start at this file's folder.
memory: auto

models:
  glimmer:
    aliases: [default] # takes any model name that a client sends
    # Write -c: without it, llama-server sizes the context to whatever memory is free.
    args: -m glimmer-Q4_K_M.gguf -c 131072 -ngl 99 -fa on -np 1
    profiles:
      # The first profile is used until there is evidence for another. `off` needs no entry.
      dflash:
        args: -md dflash.gguf --spec-type draft-dflash --spec-draft-n-max 15
        # Leave rules such as these out unless you need a guarantee. With one process, every
        # request that a rule turns away forces a swap.
        # max_context: 4k
        # turns: first
