# Bash completion for s3ckpt. Commands, options and their choices come from its help.
# shellcheck shell=bash

# Prints each option, and after a blank what it takes.
_s3ckpt_options() {
    { "$1" help ${2:+"$2"} && "$1" help; } 2>/dev/null |
        sed -nE 's/^ +(-., )?(--[a-z-]+)( [^ ]+)?.*/\2\3/p' | awk '!seen[$1]++'
}

_s3ckpt() {
    local program=${COMP_WORDS[0]} current=${COMP_WORDS[COMP_CWORD]} command='' root='' takes='' word options i
    options=$(_s3ckpt_options "$program")
    for ((i = 1; i < COMP_CWORD; i++)); do
        word=${COMP_WORDS[i]}
        if [[ $word == = ]]; then
            continue
        elif [[ $takes ]]; then
            takes=''
        elif [[ $word == -* ]]; then
            takes=$(awk -v option="$word" '$1 == option { print $2 }' <<<"$options")
        elif [[ ! $command && $word != help ]]; then
            command=$word
            options=$(_s3ckpt_options "$program" "$command")
        elif [[ ! $root ]]; then
            root=$word
        fi
    done
    [[ $current == = ]] && current=''

    local words='' option=${COMP_WORDS[COMP_CWORD - 1]}
    if [[ $takes == [a-z]* ]]; then
        words=${takes//|/ }
    elif [[ ($option == --step || $option == --after) && $command != save && -d $root ]]; then
        # Only a directory is listed: a key press should not wait for the network.
        words=$("$program" ls "$root" --quick 2>/dev/null | awk '$3 == "committed" && $2 != "-" { print $2 }')
    elif [[ ! $takes && $current == -* ]]; then
        words=$(cut -d' ' -f1 <<<"$options")
    elif [[ ! $takes && ! $command ]]; then
        words=$("$program" help | sed -nE 's/^  ([a-z]+)  .*/\1/p')
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}

complete -o default -F _s3ckpt s3ckpt
