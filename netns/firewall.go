//go:build linux

package netns

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables"
)

// dockerChain shows that Docker manages a filter table.
const dockerChain = "DOCKER-USER"

// DockerException lets one range of Berth's through the policy that Docker gives iptables' FORWARD chain, which is to drop.
// Its two rules go at the chain's end, so every rule of the machine's owner still comes first.
//
// It runs the machine's iptables, as Docker does, and so finds the same tables whether they are legacy or nftables.
type DockerException struct {
	// Name is the rules' comment.
	Name  string
	Range netip.Prefix
	// Links is the start of the names of the links that the range is behind, or empty for any.
	Links string
}

// Refresh adds the rules if Docker runs and they are missing.
func (e DockerException) Refresh() error {
	// Docker needs ip_forward, and most machines are spared a process this way.
	if global, err := readSysctl(globalForwarding); err != nil || global == forwardingOff {
		return err
	}
	forward, present := e.list()
	// A crash may have left the rules of another range.
	current := len(present) == 2 && slices.Contains(present[0], e.Range.String())
	if current || !slices.Contains(forward, "-P FORWARD DROP") || !slices.Contains(forward, "-A FORWARD -j "+dockerChain) {
		return nil
	}
	if err := e.Close(); err != nil {
		return err
	}
	for _, side := range [][2]string{{"-s", "-i"}, {"-d", "-o"}} {
		if _, err := iptables("iptables", "-A", "FORWARD", side[0], e.Range.String(), side[1], e.Links+"+", "-m", "comment", "--comment", e.Name, "-j", "ACCEPT"); err != nil {
			return err
		}
	}
	return nil
}

// Close removes the rules.
func (e DockerException) Close() error {
	_, present := e.list()
	for _, words := range present {
		if _, err := iptables("iptables", append([]string{"-D"}, words[1:]...)...); err != nil {
			return err
		}
	}
	return nil
}

// list returns the FORWARD chain, and the words of this exception's rules in it.
func (e DockerException) list() (forward []string, own [][]string) {
	forward, _ = iptables("iptables", "-S", "FORWARD") // where that fails, Docker has no rules either
	for _, line := range forward {
		if words := strings.Fields(strings.ReplaceAll(line, `"`, "")); slices.Contains(words, e.Name) {
			own = append(own, words)
		}
	}
	return forward, own
}

func iptables(program string, args ...string) (lines []string, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	output, err := exec.CommandContext(ctx, program, append([]string{"-w"}, args...)...).CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("%s %s: %w: %.300s", program, strings.Join(args, " "), err, output)
	}
	return strings.Split(string(output), "\n"), nil
}

// A Firewall is another program's chain that drops or rejects what no rule of it accepts.
type Firewall struct {
	// Chain is the table's name and the chain's.
	Chain string
	// Tool is UFW, Firewalld, Docker or empty.
	Tool string
}

// The tools that are known by their chains.
const (
	UFW       = "ufw"
	Firewalld = "firewalld"
	Docker    = "Docker"
)

// Firewalls returns those at the input or the forward hook, of nftables and of iptables-legacy. It changes nothing.
func Firewalls(hook *nftables.ChainHook) (found []Firewall, err error) {
	chains, err := new(nftables.Conn).ListChains()
	if err != nil {
		return nil, fmt.Errorf("list nftables chains: %w", err)
	}
	chains = slices.DeleteFunc(chains, func(c *nftables.Chain) bool {
		return c.Table.Family != nftables.TableFamilyINet && c.Table.Family != nftables.TableFamilyIPv4
	})
	names := map[string][]string{}
	for _, c := range chains {
		names[c.Table.Name] = append(names[c.Table.Name], c.Name)
	}
	for _, c := range chains {
		tool := toolOf(c.Table.Name, names[c.Table.Name])
		// firewalld's chains accept by policy, and end with a rule that rejects.
		if c.Hooknum != nil && *c.Hooknum == *hook && (drops(c) || tool == Firewalld && c.Type == nftables.ChainTypeFilter) {
			found = append(found, Firewall{Chain: c.Table.Name + " " + c.Name, Tool: tool})
		}
	}
	return append(found, legacyFirewalls(hook)...), nil
}

func legacyFirewalls(hook *nftables.ChainHook) []Firewall {
	// Listing the table would make it. The file is missing without the legacy modules.
	tables, _ := os.ReadFile("/proc/thread-self/net/ip_tables_names")
	if !slices.Contains(strings.Fields(string(tables)), "filter") {
		return nil
	}
	lines, _ := iptables("iptables-legacy", "-S") // without the program, no tool can have filled the table
	var names []string
	for _, line := range lines {
		if name, declared := strings.CutPrefix(line, "-N "); declared {
			names = append(names, name)
		}
	}
	chain, tool := "FORWARD", toolOf("filter", names)
	if *hook == *nftables.ChainHookInput {
		chain = "INPUT"
	}
	if tool != Firewalld && !slices.Contains(lines, "-P "+chain+" DROP") {
		return nil
	}
	return []Firewall{{Chain: "filter " + chain + " of iptables-legacy", Tool: tool}}
}

func toolOf(table string, chains []string) string {
	switch {
	case table == "firewalld", slices.Contains(chains, "FORWARD_direct"): // its two backends
		return Firewalld
	case slices.Contains(chains, "ufw-before-forward"):
		return UFW
	case slices.Contains(chains, dockerChain):
		return Docker
	}
	return ""
}

// CheckFirewall returns an error if nftables cannot be used, and otherwise names the chains of other
// tools that drop an appliance's forwarded packets by default. It changes nothing.
func CheckFirewall() (dropping []string, err error) {
	found, err := Firewalls(nftables.ChainHookForward)
	for _, firewall := range found {
		// Docker gets an exception, and firewalld's default zone forwards between its links.
		if firewall.Tool != Docker && firewall.Tool != Firewalld {
			dropping = append(dropping, firewall.Chain)
		}
	}
	return dropping, err
}
