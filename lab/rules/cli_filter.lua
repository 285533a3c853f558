-- The rules that sbatch applies itself. The lab puts a table of its own rules, `has`, before this text.

function slurm_cli_pre_submit(options, offset)
    if has["no-mem"] and options["type"] == "sbatch" and (options["mem"] or options["mem-per-cpu"]) then
        slurm.log_error("The --mem options are not allowed: a job gets all of a node's memory.")
        return slurm.ERROR
    end
    return slurm.SUCCESS
end

function slurm_cli_setup_defaults(options, early) return slurm.SUCCESS end

function slurm_cli_post_submit(offset, job, step) return slurm.SUCCESS end
