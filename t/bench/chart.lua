-- Draws bars as SVG. The picture has a background of its own, so that it reads in a dark theme too.

local WIDTH, LABELS, LONGEST_BAR, ROW = 780, 270, 440, 28
local OURS, OTHERS = "#0969da", "#8c959f"

local FRAME = [[
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" width="%d"
     font-family="sans-serif" font-size="14" fill="#1f2328">
<title>%s</title>
<rect width="100%%" height="100%%" rx="6" fill="#ffffff"/>
%s
</svg>
]]

local function text(x, y, words, attributes)
    return ('<text x="%.0f" y="%d"%s>%s</text>'):format(x, y, attributes or "", words)
end

-- Each bar has a `group`, a `label`, a `value`, and `ours` if it is to stand out.
return function(title, bars)
    local greatest = 0
    for _, bar in ipairs(bars) do
        greatest = math.max(greatest, bar.value)
    end
    local parts, y, group = { text(16, ROW, title, ' font-size="16" font-weight="bold"') }, ROW, nil
    for _, bar in ipairs(bars) do
        if bar.group ~= group then
            group, y = bar.group, y + ROW + 8
            table.insert(parts, text(16, y, group, ' font-weight="bold"'))
        end
        y = y + ROW
        local length = LONGEST_BAR * bar.value / greatest
        local rectangle = '<rect x="%d" y="%d" width="%.1f" height="20" fill="%s"/>'
        table.insert(parts, text(LABELS - 10, y, bar.label, ' text-anchor="end"'))
        table.insert(parts, rectangle:format(LABELS, y - 15, length, bar.ours and OURS or OTHERS))
        table.insert(parts, text(LABELS + length + 8, y, ("%.2f"):format(bar.value)))
    end
    return FRAME:format(WIDTH, y + ROW, WIDTH, title, table.concat(parts, "\n"))
end
