//go:build linux

package metricsapi

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	core "k8s.io/api/core/v1"
	discovery "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coreapply "k8s.io/client-go/applyconfigurations/core/v1"
	discoveryapply "k8s.io/client-go/applyconfigurations/discovery/v1"
	rbacapply "k8s.io/client-go/applyconfigurations/rbac/v1"
	metrics "k8s.io/metrics/pkg/apis/metrics/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const (
	apiService = "/apis/apiregistration.k8s.io/v1/apiservices/v1beta1." + metrics.GroupName
	// repairInterval is how soon what the tenant has removed is put back.
	repairInterval = time.Minute
	nameOfPort     = "https"
)

// Offer registers the API in the cluster, or takes that back. It leaves an APIService alone that leads to another server.
func (s *Server) Offer(ctx context.Context, wanted bool) error {
	if !s.offeredAt.IsZero() && s.offered == wanted && (!wanted || time.Since(s.offeredAt) < repairInterval) {
		return nil
	}
	var found struct {
		Spec struct{ Service struct{ Name string } }
	}
	text, err := s.client.Discovery().RESTClient().Get().AbsPath(apiService).DoRaw(ctx)
	exists := err == nil
	if exists {
		err = json.Unmarshal(text, &found)
	}
	switch ours := found.Spec.Service.Name == serviceName; {
	case client.IgnoreNotFound(err) != nil:
	case wanted && (ours || !exists):
		err = s.register(ctx)
	case ours:
		err = errors.Join(s.client.Discovery().RESTClient().Delete().AbsPath(apiService).Do(ctx).Error(),
			s.client.CoreV1().Services(metav1.NamespaceSystem).Delete(ctx, serviceName, metav1.DeleteOptions{}))
	}
	if err = client.IgnoreNotFound(err); err == nil {
		s.offered, s.offeredAt = wanted, time.Now()
	}
	return err
}

func (s *Server) register(ctx context.Context) error {
	options := metav1.ApplyOptions{FieldManager: "berth", Force: true}
	_, errService := s.client.CoreV1().Services(metav1.NamespaceSystem).Apply(ctx, coreapply.Service(serviceName, metav1.NamespaceSystem).
		WithSpec(coreapply.ServiceSpec().WithPorts(coreapply.ServicePort().WithName(nameOfPort).WithPort(443))), options)
	_, errSlice := s.client.DiscoveryV1().EndpointSlices(metav1.NamespaceSystem).Apply(ctx, discoveryapply.EndpointSlice(serviceName, metav1.NamespaceSystem).
		WithLabels(map[string]string{discovery.LabelServiceName: serviceName}).WithAddressType(discovery.AddressTypeIPv4).
		WithEndpoints(discoveryapply.Endpoint().WithAddresses(address).WithConditions(discoveryapply.EndpointConditions().WithReady(true))).
		WithPorts(discoveryapply.EndpointPort().WithName(nameOfPort).WithPort(443).WithProtocol(core.ProtocolTCP)), options)
	_, errRole := s.client.RbacV1().ClusterRoles().Apply(ctx, rbacapply.ClusterRole("berth:metrics-reader").
		WithLabels(map[string]string{"rbac.authorization.k8s.io/aggregate-to-view": "true"}).
		WithRules(rbacapply.PolicyRule().WithAPIGroups(metrics.GroupName).WithResources("pods", "nodes").WithVerbs("get", "list")), options)
	if err := errors.Join(errService, errSlice, errRole); err != nil {
		return err
	}
	manifest := fmt.Appendf(nil, `{"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": "v1beta1.%s"}, "spec": {
		"group": %[1]q, "version": "v1beta1", "groupPriorityMinimum": 100, "versionPriority": 100, "service": {"namespace": %q, "name": %q}, "caBundle": %q}}`,
		metrics.GroupName, metav1.NamespaceSystem, serviceName, base64.StdEncoding.EncodeToString(s.identity.ServerCA.CertPEM()))
	return s.client.Discovery().RESTClient().Patch(types.ApplyPatchType).AbsPath(apiService).Param("fieldManager", "berth").Param("force", "true").Body(manifest).Do(ctx).Error()
}
