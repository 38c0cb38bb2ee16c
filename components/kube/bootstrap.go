//go:build linux

package kube

import (
	"context"
	"encoding/base32"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sync/errgroup"
	admission "k8s.io/api/admissionregistration/v1"
	core "k8s.io/api/core/v1"
	discovery "k8s.io/api/discovery/v1"
	networking "k8s.io/api/networking/v1"
	rbac "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	apply "k8s.io/client-go/applyconfigurations/admissionregistration/v1"
	coreapply "k8s.io/client-go/applyconfigurations/core/v1"
	rbacapply "k8s.io/client-go/applyconfigurations/rbac/v1"
)

const (
	usersNamespace = "users"
	enforceLabel   = "pod-security.kubernetes.io/enforce"
	warnLabel      = "pod-security.kubernetes.io/warn"
	nodeRoleName   = "berth:node"
)

// Tenant is what a cluster's bootstrap depends on.
type Tenant struct {
	// Subject is the owner's name.
	Subject string
	// Revoked withholds the owner's ServiceAccount.
	Revoked   bool
	FrontPort int32
	// Ingresses is true if Berth serves them.
	Ingresses bool
}

// ownerAccount returns the name of the owner's ServiceAccount.
func ownerAccount(subject string) string {
	return "did-" + strings.ToLower(base32.StdEncoding.WithPadding(base32.NoPadding).EncodeToString([]byte(subject)))
}

// OwnerAccountKey returns the store's key of the owner's ServiceAccount. Every token of it dies with that key.
func OwnerAccountKey(subject string) string {
	return "/registry/serviceaccounts/" + usersNamespace + "/" + ownerAccount(subject)
}

// Bootstrap hardens the cluster, reads the hardening back, and grants the owner their rights. It can be repeated.
func (a *Access) Bootstrap(ctx context.Context, tenant Tenant) error {
	options := metav1.ApplyOptions{FieldManager: fieldManager, Force: true}
	core := a.client.CoreV1()
	var all errgroup.Group
	all.Go(func() error { return a.harden(ctx, tenant, options) })
	all.Go(func() error {
		// An apiserver may be ready before it has made namespace default and that Service. Until then, a controller-manager
		// that is starting would also delete the Endpoints.
		if err := a.awaitAPIService(ctx); err != nil {
			return fmt.Errorf("wait for the apiserver to create the Service default/%s: %w", apiService, err)
		}
		all.Go(func() error { return a.publishEndpoint(ctx, tenant.FrontPort, options) })
		// The controller-manager would make it a moment later, but a first pod needs it at once.
		return failed("make the default ServiceAccount")(core.ServiceAccounts("default").Apply(ctx, coreapply.ServiceAccount("default", "default"), options))
	})
	for _, binding := range bindings(tenant) {
		all.Go(func() error {
			return failed("bind " + *binding.Name)(a.client.RbacV1().ClusterRoleBindings().Apply(ctx, binding, options))
		})
	}
	for _, r := range rules() {
		all.Go(func() error { return a.enforce(ctx, r, options) })
	}
	all.Go(func() error {
		return failed("apply the nodes' ClusterRole")(a.client.RbacV1().ClusterRoles().Apply(ctx, nodeRole(), options))
	})
	all.Go(func() error { return a.registerDriver(ctx, options) })
	all.Go(func() error { return a.offerVolumes(ctx) })
	if tenant.Ingresses {
		all.Go(func() error { return a.offerIngresses(ctx) })
	}
	return all.Wait()
}

// failed wraps the error of a call whose result is of no interest.
func failed(step string) func(any, error) error {
	return func(_ any, err error) error {
		if err != nil {
			return fmt.Errorf("%s: %w", step, err)
		}
		return nil
	}
}

func (a *Access) harden(ctx context.Context, tenant Tenant, options metav1.ApplyOptions) error {
	namespaces, accounts := a.client.CoreV1().Namespaces(), a.client.CoreV1().ServiceAccounts(usersNamespace)
	labels := map[string]string{enforceLabel: "baseline", warnLabel: "restricted"}
	if _, err := namespaces.Apply(ctx, coreapply.Namespace(usersNamespace).WithLabels(labels), options); err != nil {
		return fmt.Errorf("set the Pod Security labels of namespace users: %w", err)
	}
	names := []string{"default"}
	if !tenant.Revoked {
		names = append(names, ownerAccount(tenant.Subject))
	}
	for _, name := range names {
		if _, err := accounts.Apply(ctx, coreapply.ServiceAccount(name, usersNamespace).WithAutomountServiceAccountToken(false), options); err != nil {
			return fmt.Errorf("make ServiceAccount users/%s: %w", name, err)
		}
	}

	// A tenant's webhook may have changed what was written.
	namespace, errNamespace := namespaces.Get(ctx, usersNamespace, metav1.GetOptions{})
	account, errAccount := accounts.Get(ctx, "default", metav1.GetOptions{})
	if err := errors.Join(errNamespace, errAccount); err != nil {
		return fmt.Errorf("verify the security settings of namespace users: %w", err)
	}
	for label, want := range labels {
		if got := namespace.Labels[label]; got != want {
			return fmt.Errorf("hardening is not in force: namespace users has %s=%q, not %q", label, got, want)
		}
	}
	if mounts := account.AutomountServiceAccountToken; mounts == nil || *mounts {
		return errors.New("hardening is not in force: ServiceAccount users/default mounts its token")
	}
	return nil
}

func bindings(tenant Tenant) []*rbacapply.ClusterRoleBindingApplyConfiguration {
	bind := func(name, role string, subjects ...*rbacapply.SubjectApplyConfiguration) *rbacapply.ClusterRoleBindingApplyConfiguration {
		return rbacapply.ClusterRoleBinding(name).WithSubjects(subjects...).
			WithRoleRef(rbacapply.RoleRef().WithAPIGroup(rbac.GroupName).WithKind("ClusterRole").WithName(role))
	}
	return []*rbacapply.ClusterRoleBindingApplyConfiguration{
		bind("berth:cluster-owners", "cluster-admin",
			rbacapply.Subject().WithAPIGroup(rbac.GroupName).WithKind(rbac.GroupKind).WithName(OwnersGroup),
			rbacapply.Subject().WithKind(rbac.ServiceAccountKind).WithNamespace(usersNamespace).WithName(ownerAccount(tenant.Subject))),
		bind("berth:cluster-editors", "edit", rbacapply.Subject().WithAPIGroup(rbac.GroupName).WithKind(rbac.GroupKind).WithName(EditorsGroup)),
		bind("berth:cluster-viewers", "view", rbacapply.Subject().WithAPIGroup(rbac.GroupName).WithKind(rbac.GroupKind).WithName(ViewersGroup)),
		bind(kubeletClientName, "system:kubelet-api-admin",
			rbacapply.Subject().WithAPIGroup(rbac.GroupName).WithKind(rbac.UserKind).WithName(kubeletClientName)),
		bind(nodeRoleName, nodeRoleName, rbacapply.Subject().WithAPIGroup(rbac.GroupName).WithKind(rbac.GroupKind).WithName(NodesGroup)),
	}
}

// nodeRole is what kube-proxy, DNS and NetworkPolicy read on each node. It has no Secret or ConfigMap in it.
func nodeRole() *rbacapply.ClusterRoleApplyConfiguration {
	read := func(group string, resources ...string) *rbacapply.PolicyRuleApplyConfiguration {
		return rbacapply.PolicyRule().WithAPIGroups(group).WithResources(resources...).WithVerbs("get", "list", "watch")
	}
	return rbacapply.ClusterRole(nodeRoleName).WithRules(
		read("", "nodes", "pods", "namespaces", "services"), read(discovery.GroupName, "endpointslices"),
		read("networking.k8s.io", "networkpolicies", "servicecidrs"),
		rbacapply.PolicyRule().WithAPIGroups("events.k8s.io").WithResources("events").WithVerbs("create", "patch", "update"))
}

// offerIngresses leaves a cluster alone that has a class, since the tenant may have put their own in the place of this one.
func (a *Access) offerIngresses(ctx context.Context) error {
	classes := a.client.NetworkingV1().IngressClasses()
	if found, err := classes.List(ctx, metav1.ListOptions{Limit: 1}); err != nil || len(found.Items) > 0 {
		return failed("look for an IngressClass")(nil, err)
	}
	_, err := classes.Create(ctx, &networking.IngressClass{
		ObjectMeta: metav1.ObjectMeta{Name: IngressClass, Annotations: map[string]string{networking.AnnotationIsDefaultIngressClass: "true"}},
		Spec:       networking.IngressClassSpec{Controller: IngressController},
	}, metav1.CreateOptions{FieldManager: fieldManager})
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("make the IngressClass %s: %w", IngressClass, err)
	}
	return nil
}

// A rule is an admission policy on core resources.
type rule struct {
	name      string
	operation admission.OperationType
	resources []string
	// allowed is in CEL, and refusal is what a client is told otherwise.
	allowed, refusal string
}

// A node's host is a stranger. With pods of its own it could join any Service, and with another's name draw the pods meant for that.
func rules() []rule {
	noNode := fmt.Sprintf("!(%q in request.userInfo.groups)", NodesGroup)
	hostname := fmt.Sprintf(".metadata.?labels[?%q].orValue(request.name)", core.LabelHostname)
	return []rule{{
		name: "berth-users-secrets", operation: admission.Create, resources: []string{"secrets"},
		allowed: fmt.Sprintf("request.namespace != %q || request.userInfo.username == %q", usersNamespace, adminName),
		refusal: "only Berth creates Secrets in namespace users: use another namespace",
	}, {
		name: "berth-no-mirror-pods", operation: admission.Create, resources: []string{"pods"},
		allowed: noNode, refusal: "a node may not create pods",
	}, {
		name: "berth-node-names", operation: admission.Update, resources: []string{"nodes", "nodes/status"},
		allowed: fmt.Sprintf("%s || object%s in [request.name, oldObject%[2]s]", noNode, hostname),
		refusal: "a node's hostname label must be its own name",
	}}
}

func (a *Access) enforce(ctx context.Context, r rule, options metav1.ApplyOptions) error {
	covered := apply.NamedRuleWithOperations().WithAPIGroups("").WithAPIVersions("v1").WithResources(r.resources...).WithOperations(r.operation)
	policy := apply.ValidatingAdmissionPolicy(r.name).WithSpec(apply.ValidatingAdmissionPolicySpec().
		WithMatchConstraints(apply.MatchResources().WithResourceRules(covered)).
		WithValidations(apply.Validation().WithExpression(r.allowed).WithMessage(r.refusal).WithReason(metav1.StatusReasonForbidden)))
	binding := apply.ValidatingAdmissionPolicyBinding(r.name).WithSpec(apply.ValidatingAdmissionPolicyBindingSpec().
		WithPolicyName(r.name).WithValidationActions(admission.Deny))
	client, step := a.client.AdmissionregistrationV1(), failed("apply the admission policy "+r.name)
	return errors.Join(
		step(client.ValidatingAdmissionPolicies().Apply(ctx, policy, options)),
		step(client.ValidatingAdmissionPolicyBindings().Apply(ctx, binding, options)))
}
