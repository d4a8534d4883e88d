"""torch's private names, the patch helper and differences between versions. Nothing of ours."""
