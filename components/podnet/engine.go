//go:build linux

package podnet

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/informers"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"sigs.k8s.io/kube-network-policies/pkg/networkpolicy"
)

// startEngine runs kube-network-policies until ctx ends, and then sends its result.
func startEngine(ctx context.Context, client kubernetes.Interface, node string, log *slog.Logger) (<-chan error, error) {
	watches := informers.NewSharedInformerFactory(client, 0)
	// NetfilterBug1766Fix is for DNS behind a Service. It would put questions to this node's own DNS under policy.
	config := networkpolicy.Config{NodeName: node, QueueID: engineQueue, NFTableName: engineTable, NRIdisabled: true}
	engine, err := networkpolicy.NewController(client, watches.Networking().V1().NetworkPolicies(), watches.Core().V1().Namespaces(),
		podWatch{watches.Core().V1().Pods()}, nil, nil, nil, nil, config)
	if err != nil {
		return nil, fmt.Errorf("make the policy engine: %w", err)
	}
	watches.Start(ctx.Done())
	ended := make(chan error, 1)
	// The engine tells of each change of its rules, which is for debugging.
	go func() { ended <- engine.Run(logr.NewContext(ctx, logr.FromSlogHandler(log.Handler()).V(1))) }()
	return ended, nil
}

// podWatch and podCache lead the engine to a podIndex.
type (
	podWatch struct{ coreinformers.PodInformer }
	podCache struct{ cache.SharedIndexInformer }
)

func (w podWatch) Informer() cache.SharedIndexInformer { return podCache{w.PodInformer.Informer()} }
func (c podCache) GetIndexer() cache.Indexer           { return podIndex{c.SharedIndexInformer.GetIndexer()} }

// A podIndex is where the engine looks up the pod that has an address.
type podIndex struct{ cache.Indexer }

func (i podIndex) ByIndex(index, address string) ([]any, error) {
	pods, err := i.Indexer.ByIndex(index, address)
	// A pod that has ended keeps its address in its status, and would lend its labels to the next pod that gets it.
	pods = slices.DeleteFunc(pods, func(pod any) bool {
		phase := pod.(*corev1.Pod).Status.Phase
		return phase == corev1.PodSucceeded || phase == corev1.PodFailed
	})
	if err == nil && len(pods) == 0 {
		// The engine takes an error for "no pod". At an empty list it asks its NRI plugin, and panics for having none.
		return nil, errors.New("no pod has the address")
	}
	return pods, err
}
