//go:build linux

package podnet

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
	"k8s.io/client-go/kubernetes"
)

const (
	// engineTable sends the first packet of each connection to the engine if it is from or to an address in engineSet,
	// which has this node's pods that a policy selects. With no engine running, the kernel drops those packets.
	engineTable = "berth-policy"
	engineSet   = "podips-v4"
	engineQueue = 4210
	// holdTable does the same dropping in its place, because the engine removes its table whenever it returns.
	holdTable = "berth-policy-hold"
)

// ErrNoQueue means that this kernel cannot enforce NetworkPolicy.
var ErrNoQueue = errors.New("the kernel has no nft_queue")

// EnforcePolicies returns once the cluster's NetworkPolicies are in force for a node's pods, and keeps them so until ctx
// ends. After that or a crash, the pods that a policy selected get no new connections until the next call or Remove.
// Prepare must have been called.
//
// Policies do not govern a pod's traffic to its own node, which includes DNS and the apiserver, or root's from there.
func EnforcePolicies(ctx context.Context, client kubernetes.Interface, node string, log *slog.Logger) error {
	if err := probeQueue(); err != nil {
		return err
	}
	if queueIsBound() {
		return fmt.Errorf("another program reads netfilter queue %d: stop the other `berth node` on this machine", engineQueue)
	}
	if err := hold(); err != nil {
		return err
	}
	log = cmp.Or(log, slog.New(slog.DiscardHandler))
	engineCtx, stopEngine := context.WithCancel(context.WithoutCancel(ctx))
	stop := func() {
		if err := hold(); err != nil {
			log.Error("the policy engine stays, since its end would open the pods", "err", err)
			return
		}
		stopEngine()
	}
	ended, err := startEngine(engineCtx, client, node, log)
	if err == nil {
		err = awaitEngine(ctx, ended)
	}
	if err == nil {
		err = releaseHold()
	}
	if err != nil {
		stop()
		return err
	}
	context.AfterFunc(ctx, stop)
	return nil
}

// probeQueue adds a rule that queues, and removes it in the same transaction.
func probeQueue() error {
	const name = "berth-probe"
	queues := []chain{{name: "queue", rules: []rule{{&expr.Queue{Num: engineQueue}}}}}
	err := replaceTables(table{name: name, chains: queues}, table{name: name})
	if errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("enforce NetworkPolicy: %w: install the kernel's modules, or boot one with CONFIG_NFT_QUEUE", ErrNoQueue)
	}
	return err
}

// awaitEngine returns when the engine reads its queue, which is the last step of its start.
func awaitEngine(ctx context.Context, ended <-chan error) error {
	for tick := time.Tick(50 * time.Millisecond); !queueIsBound(); {
		select {
		case <-ctx.Done():
			return fmt.Errorf("read pods, namespaces and NetworkPolicies from the apiserver: %w", context.Cause(ctx))
		case err := <-ended:
			return fmt.Errorf("start the policy engine: %w", err)
		case <-tick:
		}
	}
	return nil
}

func queueIsBound() bool {
	queues, _ := os.ReadFile("/proc/net/netfilter/nfnetlink_queue") // it is missing until the first is bound
	for line := range bytes.Lines(queues) {
		if bytes.HasPrefix(bytes.TrimSpace(line), []byte(strconv.Itoa(engineQueue)+" ")) {
			return true
		}
	}
	return false
}

// selectedPods returns the addresses in the engine's table, if there is one.
func selectedPods() (addresses []nftables.SetElement, found bool, err error) {
	conn, err := nftables.New()
	if err != nil {
		return nil, false, fmt.Errorf("open nftables: %w", err)
	}
	tables, err := conn.ListTablesOfFamily(nftables.TableFamilyINet)
	if err != nil {
		return nil, false, fmt.Errorf("list nftables tables: %w", err)
	}
	if !slices.ContainsFunc(tables, func(t *nftables.Table) bool { return t.Name == engineTable }) {
		return nil, false, nil
	}
	if addresses, err = conn.GetSetElements(&nftables.Set{Table: inetTable(engineTable), Name: engineSet}); err != nil {
		return nil, false, fmt.Errorf("read nftables table %s: %w", engineTable, err)
	}
	return addresses, true, nil
}

// hold swaps the engine's table for one that stays. Without such a table, an earlier hold goes on.
func hold() error {
	addresses, found, err := selectedPods()
	if !found {
		return err
	}
	return replaceTables(table{name: holdTable, sets: map[string][]nftables.SetElement{engineSet: addresses}, chains: []chain{{
		name: "forward", kind: nftables.ChainTypeFilter, hook: nftables.ChainHookForward, priority: nftables.ChainPriorityFilter,
		rules: []rule{when(answer(), accept()), when(addressIn(source, engineSet), drop()), when(addressIn(destination, engineSet), drop())},
	}}}, table{name: engineTable})
}

func releaseHold() error {
	if _, found, err := selectedPods(); err != nil {
		return err
	} else if !found {
		// The engine goes on after such a failure.
		return fmt.Errorf("the policy engine could not write nftables table %s: its log says why", engineTable)
	}
	return replaceTables(table{name: holdTable})
}
