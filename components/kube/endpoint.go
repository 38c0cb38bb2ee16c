//go:build linux

package kube

import (
	"context"
	"fmt"
	"time"

	core "k8s.io/api/core/v1"
	discovery "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	coreapply "k8s.io/client-go/applyconfigurations/core/v1"
	discoveryapply "k8s.io/client-go/applyconfigurations/discovery/v1"
)

const (
	// apiService is the apiserver's Service in namespace default, and apiPortName is the name of its port.
	apiService, apiPortName = "kubernetes", "https"
	// apiServiceTimeout outlasts the 10 seconds after which an apiserver tries again to create that Service.
	apiServiceTimeout = 15 * time.Second
)

// publishEndpoint points the apiserver's Service at the front. An apiserver would publish its own port, which no node
// can reach and which changes with each upgrade.
func (a *Access) publishEndpoint(ctx context.Context, port int32, options metav1.ApplyOptions) error {
	slice := discoveryapply.EndpointSlice(apiService, core.NamespaceDefault).
		WithLabels(map[string]string{discovery.LabelServiceName: apiService}).
		WithAddressType(discovery.AddressTypeIPv4).
		WithEndpoints(discoveryapply.Endpoint().WithAddresses(AdvertiseAddress).WithConditions(discoveryapply.EndpointConditions().WithReady(true))).
		WithPorts(discoveryapply.EndpointPort().WithName(apiPortName).WithPort(port).WithProtocol(core.ProtocolTCP))
	if _, err := a.client.DiscoveryV1().EndpointSlices(core.NamespaceDefault).Apply(ctx, slice, options); err != nil {
		return fmt.Errorf("publish the apiserver's EndpointSlice: %w", err)
	}
	endpoints := coreapply.Endpoints(apiService, core.NamespaceDefault).
		WithLabels(map[string]string{discovery.LabelSkipMirror: "true"}).
		WithSubsets(coreapply.EndpointSubset().
			WithAddresses(coreapply.EndpointAddress().WithIP(AdvertiseAddress)).
			WithPorts(coreapply.EndpointPort().WithName(apiPortName).WithPort(port).WithProtocol(core.ProtocolTCP)))
	return failed("publish the apiserver's Endpoints")(a.client.CoreV1().Endpoints(core.NamespaceDefault).Apply(ctx, endpoints, options))
}

func (a *Access) awaitAPIService(ctx context.Context) error {
	return wait.PollUntilContextTimeout(ctx, 25*time.Millisecond, apiServiceTimeout, true, func(ctx context.Context) (bool, error) {
		_, err := a.client.CoreV1().Services(core.NamespaceDefault).Get(ctx, apiService, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return false, nil
		}
		return err == nil, err
	})
}
