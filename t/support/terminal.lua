-- A command in a real terminal: a tmux of its own.

local system = require("support.system")
local world = require("support.world")

local Terminal = {}
Terminal.__index = Terminal

function Terminal:tmux(arguments)
    return system.run(("tmux -u -f /dev/null -S %s/socket %s"):format(self.dir, arguments))
end

-- Waits until the screen matches a Lua pattern, and returns it.
function Terminal:await(pattern)
    local screen
    local found = pcall(system.await, "the screen", function()
        screen = self:tmux("capture-pane -p")
        return screen:find(pattern)
    end)
    return assert(found and screen, ("%s is not in:\n%s"):format(pattern, screen))
end

function Terminal:press(key)
    self:tmux("send-keys " .. key)
end

function Terminal:stop()
    if not self.is_closed then
        self.is_closed = self:tmux("kill-server")
    end
end

-- When the command has ended, the screen says with what.
return function(command)
    local self = setmetatable({ dir = world.dir() }, Terminal)
    local script = system.write(self.dir .. "/script", command .. '\necho "ended with $?"; stty -a; exec sleep 600\n')
    self:tmux("new-session -d -x 80 -y 24 sh " .. script)
    return world.own(self)
end
