# Stands in for a node's Python where thousands must fit on one machine. It repeats what a real worker said.
use strict;
$| = 1;
open my $transcript, '<', $ARGV[0] or die "$ARGV[0]: $!";
my @said = grep { /^\{"type":"(?!beat)/ } <$transcript>;
<STDIN>;    # the bootstrap
print "sb-boot: ready\n", shift @said;
@said = map { s/,"job":"[^"]*","attempt":\d+\}\n//r } @said;
my ($sample) = grep { /^\{"type":"sample"/ } @said;

my $stamp;
sub tell_runner { print "$_,$stamp}\n" for @_ }
$SIG{ALRM} = sub { print '{"type":"beat","time":', time, "}\n"; alarm 8 };
alarm 8;    # as in beat_interval

while (<STDIN>) {
    last if /^\{"type":"bye"/;
    tell_runner(@said) if /^\{"type":"met"/;
    next unless /^\{"type":"start".*?("job":"[^"]*").*("attempt":\d+)/;
    $stamp = "$1,$2";
    if (/"nodes":\["[^"]*",/) {
        tell_runner('{"type":"started","master":["127.0.0.1",1]') if /"node_rank":0,/;
        tell_runner('{"type":"meet","values":[0.11,0.12,0.13,0.14,0.15,0.16,0.17,0.18]');
        next;
    }
    my ($seconds, $interval) = /"run":"sleep (\d+).*"monitor":([\d.]+)/ or (tell_runner(@said), next);
    for (1 .. $seconds / $interval) {
        select undef, undef, undef, $interval;
        tell_runner($sample);
    }
    tell_runner(@said);
}
