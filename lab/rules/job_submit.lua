-- The rules that slurmctld applies. The lab puts a table of its own rules, `has`, before this text.

local function refuse(message, code)
    if message then slurm.log_user(message) end
    return code or slurm.ERROR
end

local function given(text) return text ~= nil and text ~= "" end

function slurm_job_submit(job, partitions, uid)
    if has["account"] or has["two-accounts"] or has["exported-account"] then
        if not given(job.account) then return refuse("You must name a project with -A") end
        if job.account ~= "physics" and not (has["two-accounts"] and job.account == "biology") then
            return refuse(nil, slurm.ESLURM_INVALID_ACCOUNT)
        end
    end
    if has["constraint"] and not given(job.features) then
        return refuse("Job request does not match any supported policy.")
    end
    local minutes = job.time_limit ~= slurm.NO_VAL and job.time_limit or 0
    if has["short-time"] and minutes > 120 then
        return refuse("Requested walltime is greater than the limit of 120 minutes for jobs of this size")
    end
    if has["short-qos"] and minutes > 30 then return refuse("Job request does not match any supported policy.") end
    if has["mem-per-cpu"] and job.min_mem_per_node ~= nil then
        return refuse("Requesting memory by node is not supported. Use --mem-per-cpu.")
    end
    if has["gpus-flag"] and given(job.tres_per_node) then return refuse("Ask for GPUs with --gpus.") end
    return slurm.SUCCESS
end

function slurm_job_modify(job, record, partitions, uid) return slurm.SUCCESS end
