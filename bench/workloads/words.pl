# Counts, rewrites and sorts the words of the text in the first argument.
use strict;

sub stem {
    my ($word) = @_;
    $word =~ s/(?:[aeiou]+|e?s)$//;
    return ucfirst $word;
}

my (%count, %lines, $checksum);
while (my $line = <>) {
    my @stems = map { stem($_) } grep { !/^\d+$/ } split ' ', $line;
    $count{$_}++ for @stems;
    push @{ $lines{ $stems[0] } }, $.;
    $checksum += unpack '%16C*', sprintf '%d:%s', $., join ',', sort @stems;
}
my @top = sort { $count{$b} <=> $count{$a} or $a cmp $b } keys %count;
print "@top[0 .. 4] $checksum ", scalar(keys %lines), "\n";
